"""The zoo: where each model comes from, the requests that it gets, and how close its answers must be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bench.zoo import tables
from bench.zoo.seeded_tables import SEEDED
from bench.zoo.sources import Built, Exported, Fitted, Hub, InOnnx, InWheel, Source
from planner import Options

Feed = dict[str, np.ndarray[Any, Any]]

FP32, WAVEFORM, FP16, QUANTISED = 1e-4, 3e-4, 1e-2, 1e-1
"""The largest error, as a share of the largest magnitude in the same output. docs/operators.md gives the reasons."""


@dataclass(frozen=True)
class Model:
    source: Source
    feed: Callable[..., Feed]
    """Takes a random generator and one of `shapes`."""
    shapes: Sequence[tuple[int, ...]]
    tolerance: float = FP32
    options: Options = field(default_factory=Options)


def noise(name: str) -> Callable[..., Feed]:
    return lambda random, *shape: {name: random.standard_normal(shape, np.float32)}


def text(random: np.random.Generator, batch: int, length: int) -> Feed:
    """Every row but the first ends in padding. A model gets only the inputs that it has."""
    lengths = np.r_[length, random.integers(1, length + 1, batch - 1)]
    return {
        "input_ids": random.integers(1000, 20000, (batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": random.integers(0, 2, (batch, length)),
    }


def continuation(random: np.random.Generator, batch: int, past: int, length: int) -> Feed:
    names = [f"past_key_values.{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
    cache = {name: random.standard_normal((batch, 12, past, 64), np.float32) for name in names}
    return text(random, batch, length) | cache | {"attention_mask": np.ones((batch, past + length), np.int64)}


def page(random: np.random.Generator, batch: int, channels: int, height: int, width: int) -> Feed:
    """Lines of dark marks on white. In plain noise a text detector finds nothing, and every answer is nearly 0."""
    marks = (random.random((batch, 1, height // 2 + 1, width // 2 + 1)) < 0.5).repeat(2, 2).repeat(2, 3)
    rows, columns = np.ogrid[:height, :width]
    ink = marks[..., :height, :width] & (rows % 32 > 8) & (rows % 32 < 24) & (columns % 12 < 9) & (columns % 160 > 8)
    return {"x": np.where(ink, -1, 1).repeat(channels, 1).astype(np.float32)}


def speech_chunk(random: np.random.Generator, batch: int) -> Feed:
    state = random.uniform(-0.5, 0.5, (2, batch, 128)).astype(np.float32)
    return noise("input")(random, batch, 576) | {"state": state, "sr": np.array(16000)}


def speech_chunks(random: np.random.Generator, count: int) -> Feed:
    return noise("input")(random, count, 576) | noise("h")(random, 1, 1, 128) | noise("c")(random, 1, 1, 128)


def photo(random: np.random.Generator, *shape: int) -> Feed:
    return {"images": random.random(shape, np.float32)}


def phonemes(random: np.random.Generator, length: int) -> Feed:
    """With both noise scales at 0, Piper draws nothing that reaches its answer."""
    scales = np.array([0, 1, 0], np.float32)
    return {"input": random.integers(1, 130, (1, length)), "input_lengths": np.array([length]), "scales": scales}


def transcript(random: np.random.Generator, batch: int, past: int, length: int) -> Feed:
    """A step of Whisper's decoder: the first if there is no past."""
    feed = {"input_ids": random.integers(1000, 20000, (batch, length)), "use_cache_branch": np.array([past > 0])}
    feed["cache_position"] = np.arange(past, past + length)
    for side, size in (("decoder", past), ("encoder", 1500 if past else 0)):
        for name in (f"past_key_values.{layer}.{side}.{kind}" for layer in range(4) for kind in ("key", "value")):
            feed |= noise(name)(random, batch, 6, size, 64)
    return feed | noise("encoder_hidden_states")(random, batch, 1500, 384)


def encoder(source: Source, tolerance: float = FP32) -> Model:
    return Model(source, text, [(1, 128), (3, 17), (2, 1)], tolerance)


def classifier(source: Source, tolerance: float = FP32) -> Model:
    return Model(source, noise("pixel_values"), [(batch, 3, 224, 224) for batch in (1, 2, 3)], tolerance)


def ocr(file: str, *shapes: tuple[int, ...]) -> Model:
    return Model(InWheel("rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/{file}"), page, shapes)


def silero(file: str) -> Source:
    return InWheel("silero-vad==6.2.3", f"silero_vad/data/{file}")


def both_exporters(name: str, model: Model) -> dict[str, Model]:
    return {name: model, f"{name}_legacy": model}


_LIGHT = {
    **dict.fromkeys(["bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "squeezenet", "vgg19"], "data_0"),
    **dict.fromkeys(["resnet50", "shufflenet", "zfnet512"], "gpu_0/data_0"),
}
_TABLES = {
    **dict.fromkeys(["random_forest", "random_forest_binary", "random_forest_regressor"], tables.numbers),
    **dict.fromkeys(["gradient_boosting", "logistic_regression", "svc", "svr", "perceptron"], tables.numbers),
    **dict.fromkeys(["xgboost", "xgboost_multiclass", "lightgbm", "lightgbm_regressor"], tables.numbers_with_gaps),
    "string_categories": tables.data_frame,
}
_ROWS = [(1,), (37,), (1000,)]
_XENOVA = "Xenova/all-MiniLM-L6-v2"

MODELS: dict[str, Model] = {
    "minilm": encoder(Hub(_XENOVA, "onnx/model.onnx")),
    "minilm_int8": encoder(Hub(_XENOVA, "onnx/model_quantized.onnx"), QUANTISED),
    "minilm_optimised": encoder(Exported("minilm")),
    "minilm_fp16": encoder(Exported(), FP16),
    "minilm_opset23": encoder(Exported()),
    **both_exporters("minilm_torch", encoder(Exported())),
    **both_exporters("bert", encoder(Exported())),
    **both_exporters("resnet50", classifier(Exported())),
    "resnet50_qdq": classifier(Exported("resnet50_legacy"), QUANTISED),
    "resnet50_dynamic": classifier(Exported("resnet50_legacy"), QUANTISED),
    **both_exporters("mobilenetv2", classifier(Exported())),
    **both_exporters("vit", classifier(Exported())),
    **both_exporters("distilgpt2", encoder(Exported())),
    **both_exporters("distilgpt2_cache", Model(Exported(), continuation, [(1, 0, 9), (1, 9, 1), (2, 30, 4)])),
    "ocr_detection": ocr("ch_PP-OCRv4_det_infer.onnx", (1, 3, 320, 480), (2, 3, 96, 64), (1, 3, 32, 640)),
    "ocr_recognition": ocr("ch_PP-OCRv4_rec_infer.onnx", (1, 3, 48, 320), (3, 3, 48, 97), (1, 3, 48, 640)),
    "ocr_direction": ocr("ch_ppocr_mobile_v2.0_cls_infer.onnx", (1, 3, 48, 192), (4, 3, 48, 100), (2, 3, 61, 33)),
    "silero": Model(silero("silero_vad.onnx"), speech_chunk, [(1,), (2,), (5,)], options=Options(fix={"sr": (16000,)})),
    "silero_sequence": Model(silero("silero_vad_16k_sequence.onnx"), speech_chunks, [(1,), (7,), (100,)]),
    **{
        f"light_{name}": Model(InOnnx(f"light/light_{name}.onnx"), noise(input_name), [(1, 3, 224, 224)])
        for name, input_name in _LIGHT.items()
    },
    "whisper_encoder": Model(Exported(), noise("input_features"), [(batch, 80, 3000) for batch in (1, 2, 3)]),
    **both_exporters("wav2vec2", Model(Exported(), noise("input_values"), [(1, 16000), (2, 5003), (1, 400)])),
    **both_exporters("dinov2", classifier(Exported())),
    **both_exporters(
        "convnextv2", Model(Exported(), noise("pixel_values"), [(1, 3, 224, 224), (2, 3, 96, 160), (1, 3, 75, 50)])
    ),
    "swin_legacy": classifier(Exported()),
    "t5_encoder_legacy": encoder(Exported()),
    "yolo": Model(Exported(script="export_detectors.py"), photo, [(batch, 3, 640, 640) for batch in (1, 2)]),
    "ssdlite": Model(Exported(script="export_detectors.py"), photo, [(1, 3, 320, 320)] * 2),
    "piper": Model(
        Hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        phonemes,
        [(9,), (60,)],
        WAVEFORM,
    ),
    "whisper_decoder_merged": Model(
        Exported(script="export_merged.py"), transcript, [(1, 0, 4), (1, 4, 1), (2, 30, 1)]
    ),
    **{f"table_{name}": Model(Fitted(), feed, _ROWS) for name, feed in _TABLES.items()},
    **{f"table_{name}_seeded": Model(Built(make), _TABLES[name], _ROWS) for name, make in SEEDED.items()},
}
