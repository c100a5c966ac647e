# /// script
# requires-python = ">=3.11"
# dependencies = ["accelerate", "onnxruntime", "optimum-onnx==0.1.*", "torch==2.9.*", "transformers==4.57.*"]
# ///
"""Makes Whisper's decoder as optimum merges it: one If chooses between the first step and the later ones.

optimum needs an older transformers than the other exports, so uv gives this script an environment of its own:
`uv run --script export_merged.py FOLDER NAME`.
"""

import functools
import sys
import tempfile
from pathlib import Path

import torch
from optimum.exporters.onnx import main_export

if __name__ == "__main__":
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    sys.modules["optimum.exporters.onnx.convert"].onnx_export = torch.onnx.export  # type: ignore[attr-defined]
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        main_export("openai/whisper-tiny", scratch, "automatic-speech-recognition-with-past", do_validation=False)
        Path(scratch, "decoder_model_merged.onnx").replace(Path(sys.argv[1], f"{sys.argv[2]}.onnx"))
