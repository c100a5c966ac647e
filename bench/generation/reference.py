"""Greedy generation by onnxruntime in this process, on the CPU, with its default settings."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import OrtValue


class Reference:
    """Caches stay in onnxruntime's memory. In onnxruntime-genai's files they grow in place, as in that library."""

    def __init__(self, folder: Path) -> None:
        self._session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
        self._inputs = {port.name: port.shape for port in self._session.get_inputs()}
        self._caches = [name for name in self._inputs if name.startswith("past_key_values.")]
        _, self._heads, _, self._depth = self._inputs[self._caches[0]]
        self._in_place = False
        if (genai := folder / "genai_config.json").exists():
            config = json.loads(genai.read_text())
            self._depth = config["model"]["decoder"]["head_size"]
            self._in_place = config["search"]["past_present_share_buffer"]

    def tokens(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        presents = [name.replace("past_key_values", "present") for name in self._caches]
        shape = 1, self._heads, len(prompt) + count if self._in_place else 0, self._depth
        caches = [OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32)) for _ in self._caches]
        binding, new = self._session.io_binding(), list(prompt)
        for length in range(len(prompt), len(prompt) + count):
            feed = {"input_ids": np.array([new]), "attention_mask": np.ones((1, length), np.int64)}
            if "position_ids" in self._inputs:
                feed["position_ids"] = np.arange(length - len(new), length)[None]
            for name, array in feed.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("logits")
            for past, present, cache in zip(self._caches, presents, caches, strict=True):
                binding.bind_ortvalue_input(past, cache)
                if self._in_place:
                    binding.bind_ortvalue_output(present, cache)
                else:
                    binding.bind_output(present)
            self._session.run_with_iobinding(binding)
            logits, *grown = binding.get_outputs()
            caches, new = caches if self._in_place else grown, [int(logits.numpy()[0, -1].argmax())]
            yield new[0]
