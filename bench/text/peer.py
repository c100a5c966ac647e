"""PyTorch's side of the text benchmark. It imports nothing from Fuseline, so it can run in an environment of its own.

Usage: `python peer.py JOB FOLDER KIND [ARGUMENT...]`, where a job is a function below. Answers go to stdout as JSON.
"""

import json
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

CLASSES = {
    "embed": "AutoModel",
    "rerank": "AutoModelForSequenceClassification",
    "classify": "AutoModelForSequenceClassification",
    "pictures": "AutoModelForImageClassification",
}
CALL = 32


class Positional(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def load(folder: Path, kind: str) -> Any:
    """A folder that has no weights gets seeded ones, with attention that is not flat."""
    loader = getattr(transformers, CLASSES[kind])
    if (folder / "model.safetensors").exists():
        return loader.from_pretrained(folder).eval()
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.from_pretrained(folder)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith(("query.weight", "key.weight")):
            weight.normal_(0, 1.2 * weight.shape[1] ** -0.5)
        elif weight.ndim == 1:
            weight += 0.02 * torch.randn_like(weight)
    return model


def export(folder: Path, kind: str) -> None:
    model = load(folder, kind)
    if kind == "pictures":
        inputs, axes = {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch_size"}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = dict(tokenizer(["A text.", "A longer text than that."], padding=True, return_tensors="pt"))
        axes = {0: "batch_size", 1: "sequence_length"}
    (folder / "onnx").mkdir(exist_ok=True)
    torch.onnx.export(
        Positional(model, list(inputs)).eval(),
        tuple(inputs.values()),
        str(folder / "onnx/model.part"),
        input_names=list(inputs),
        output_names=["last_hidden_state" if kind == "embed" else "logits"],
        dynamic_axes=dict.fromkeys(inputs, axes),
        opset_version=17,
        dynamo=False,
    )
    (folder / "onnx/model.part").replace(folder / "onnx/model.onnx")


def answer(folder: Path, kind: str, inputs_file: str) -> Any:
    """A row of numbers for each input, or else its score for each label. Pictures are given by their paths."""
    inputs = json.loads(Path(inputs_file).read_bytes())
    if kind == "classify":
        return transformers.pipeline("text-classification", str(folder), device="cpu")(inputs, top_k=5, truncation=True)
    if kind == "pictures":
        # Where torchvision is installed, transformers would resize with that, and get slightly different pixels.
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        pipeline = transformers.pipeline("image-classification", str(folder), image_processor=processor, device="cpu")
        return pipeline(inputs, top_k=5)
    import sentence_transformers

    if kind == "rerank":
        ranker = sentence_transformers.CrossEncoder(str(folder), device="cpu")
        return ranker.predict(inputs, activation_fn=torch.nn.Identity(), batch_size=4).tolist()
    encoder = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    return encoder.encode(inputs, batch_size=4, normalize_embeddings=True).tolist()


def photos(folder: Path, _: str) -> list[str]:
    """The two photographs that come with scikit-learn, as they are and as other kinds of file."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    for source in map(Path, load_sample_images().filenames):
        photo, stem, exif = Image.open(shutil.copy(source, folder)), folder / source.stem, Image.Exif()
        exif[0x0112] = 6
        photo.rotate(90, expand=True).save(f"{stem}-rotated.jpg", exif=exif)
        photo.convert("L").save(f"{stem}-grey.png")
        photo.convert("CMYK").save(f"{stem}-cmyk.jpg")
        photo.putalpha(200)
        photo.resize((301, 499)).save(f"{stem}-transparent.webp")
    return sorted(map(str, folder.iterdir()))


def speed(folder: Path, kind: str, texts_file: str, device: str, seconds: str) -> dict[str, Any]:
    """Passes a second over all texts, in calls of 32 and in one call, which sorts them by length."""
    from sentence_transformers import SentenceTransformer

    texts = json.loads(Path(texts_file).read_bytes())
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder / "model.safetensors").exists():
            load(folder, kind).save_pretrained(scratch)
            folder = Path(shutil.copytree(folder, scratch, ignore=lambda *_: ["onnx"], dirs_exist_ok=True))
        encoder = SentenceTransformer(str(folder), device=device)
        results = {"vectors": encoder.encode(texts[:CALL], normalize_embeddings=True).tolist()}
        if device != "cpu":
            encoder.half()
        for name, step in (("calls", CALL), ("sorted", len(texts))):
            passes = -1 if device != "cpu" else 0  # On a GPU, the first pass warms each shape up.
            start = time.perf_counter()
            while passes < 1 or time.perf_counter() - start < float(seconds) / 2:
                for first in range(0, len(texts), step):
                    encoder.encode(texts[first : first + step], batch_size=CALL, normalize_embeddings=True)
                passes += 1
                start = start if passes else time.perf_counter()
            results[name] = passes / (time.perf_counter() - start)
    return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    job, folder, *arguments = sys.argv[1:]
    result = {"export": export, "answer": answer, "photos": photos, "speed": speed}[job](Path(folder), *arguments)
    print(json.dumps(result))
