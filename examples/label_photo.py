"""A photo in, labels out.

    pip install pillow 'tritonclient[http]' torch transformers onnxscript
    fuseline serve &
    python examples/label_photo.py photo.jpg

The first run exports ResNet-50 with PyTorch, which writes two files, and uploads both. Later runs need no PyTorch.
"""

import argparse
import json
import tempfile
from pathlib import Path

import httpx
import numpy as np
import tritonclient.http as triton
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

REPOSITORY = "microsoft/resnet-50"
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def export_and_upload(server: str) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(REPOSITORY).eval()
    with tempfile.TemporaryDirectory() as folder:
        path, example = Path(folder, "resnet50.onnx"), torch.zeros(2, 3, 224, 224)
        torch.onnx.export(
            model, (example,), path, output_names=["logits"], dynamic_shapes=({0: "batch"},), verbose=False
        )
        with path.open("rb") as graph, path.with_suffix(".onnx.data").open("rb") as weights:
            files = {"model": graph, "data": weights}
            httpx.put(f"http://{server}/api/models/resnet50", files=files, timeout=None).raise_for_status()


def pixels_of(path: Path) -> np.ndarray:
    """The middle of the photo at 224 by 224, channels first, scaled as the model was trained."""
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    middle = np.asarray(ImageOps.fit(photo, (256, 256)))[16:240, 16:240]
    return ((middle / 255 - MEAN) / DEVIATION).transpose(2, 0, 1).astype(np.float32)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photos", type=Path, nargs="+")
parser.add_argument("--server", default="127.0.0.1:8000")
arguments = parser.parse_args()

batch = np.stack([pixels_of(path) for path in arguments.photos])
if not httpx.get(f"http://{arguments.server}/v2/models/resnet50/ready").is_success:
    export_and_upload(arguments.server)
with triton.InferenceServerClient(arguments.server) as client:
    pixels = triton.InferInput("pixel_values", batch.shape, "FP32").set_data_from_numpy(batch)
    answers = client.infer("resnet50", [pixels]).as_numpy("logits")

labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())["id2label"]
for path, logits in zip(arguments.photos, answers, strict=True):
    odds = np.exp(logits - logits.max())
    print(path)
    for label in np.argsort(-odds)[:3]:
        print(f"  {odds[label] / odds.sum():4.0%}  {labels[str(label)]}")
