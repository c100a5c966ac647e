"""A photo in, labels out.

    fuseline serve FOLDER &
    python examples/label_photo.py photo.jpg

FOLDER is an image classifier's, with its ONNX file. `fuseline serve hf:microsoft/resnet-50` prints how to export one.
"""

import argparse
from pathlib import Path

import httpx

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photos", type=Path, nargs="+")
parser.add_argument("--server", default="127.0.0.1:8000")
arguments = parser.parse_args()

for path in arguments.photos:
    response = httpx.post(f"http://{arguments.server}/predict?top_k=3", content=path.read_bytes(), timeout=60)
    if response.is_error:
        parser.exit(1, f"{path}: {response.json()['error']}\n")
    print(path)
    for guess in response.json():
        print(f"  {guess['score']:4.0%}  {guess['label']}")
