"""Makes Whisper's decoder as optimum merges it: one If chooses between the first step and the later ones.

It needs optimum 2.1 with optimum-onnx 0.1 and transformers 4.57, and nothing from Fuseline.
Usage: `python export_merged.py FOLDER NAME`.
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
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        main_export("openai/whisper-tiny", scratch, "automatic-speech-recognition-with-past", do_validation=False)
        Path(scratch, "decoder_model_merged.onnx").replace(Path(sys.argv[1], f"{sys.argv[2]}.onnx"))
