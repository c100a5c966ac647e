"""Read the text in pictures with RapidOCR, whose three models run in Fuseline: only one of its names is replaced.

pip install rapidocr-onnxruntime
python examples/read_text.py PICTURE...
"""

import sys

from rapidocr_onnxruntime import RapidOCR
from rapidocr_onnxruntime.utils import infer_engine

import fuseline

infer_engine.InferenceSession = fuseline.InferenceSession

reader = RapidOCR()
for picture in sys.argv[1:]:
    lines, _ = reader(picture)
    for _box, text, score in lines or ():
        print(f"{score:.3f}  {text}")
