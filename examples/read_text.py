"""Read the text in pictures with RapidOCR, whose three models run in Fuseline: only one name is replaced.

pip install rapidocr-onnxruntime
python examples/read_text.py PICTURE...
"""

import sys

import onnxruntime

import fuseline

onnxruntime.InferenceSession = fuseline.InferenceSession

from rapidocr_onnxruntime import RapidOCR  # noqa: E402 (It takes the name as it is imported.)

reader = RapidOCR()
for picture in sys.argv[1:]:
    lines, _ = reader(picture)
    for _box, text, score in lines or ():
        print(f"{score:.3f}  {text}")
