"""Makes the zoo's detectors, with seeded weights and their post-processing inside.

It needs torch and torchvision, and nothing from Fuseline. Usage: `python export_detectors.py FOLDER NAME...`.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn

CLASSES = 80


def block(before: int, after: int, side: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, side, stride, side // 2, bias=False), nn.BatchNorm2d(after), nn.SiLU()
    )


class Suppress(torch.autograd.Function):  # type: ignore[misc]
    """Exports as NonMaxSuppression over all classes. While tracing, any selection will do."""

    @staticmethod
    def forward(context: Any, boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros(2, 3, dtype=torch.long)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any) -> Any:
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in (100, 0.45, 0.25))
        return graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)


class Yolo(nn.Module):  # type: ignore[misc]
    """An anchor-free detector with heads at strides 8, 16 and 32. A picture of 640 x 640 has 8,400 boxes.

    Each row of its answer is a picture's number, a box's centre and size, a class and a score.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(block(3, 16, 3, 2), block(16, 32, 3, 2))
        self.stages = nn.ModuleList(nn.Sequential(block(n, 2 * n, 3, 2), block(2 * n, 2 * n)) for n in (32, 64, 128))
        self.merges = nn.ModuleList(block(3 * n, n, 1) for n in (64, 128))
        self.heads = nn.ModuleList(nn.Sequential(block(n, 64), nn.Conv2d(64, 4 + CLASSES, 1)) for n in (64, 128, 256))
        for head in self.heads:
            nn.init.normal_(head[1].weight, std=0.2)
            nn.init.constant_(head[1].bias[4:], -5.0)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        levels = [self.stem(images)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        for n in (2, 1):
            above = nn.functional.interpolate(levels[n + 1], scale_factor=2.0)
            levels[n] = self.merges[n - 1](torch.cat([levels[n], above], 1))
        decoded = []
        for head, level, stride in zip(self.heads, levels[1:], (8, 16, 32), strict=True):
            raw, cells = head(level).flatten(2).sigmoid(), torch.arange(640 // stride)
            grid = torch.stack(torch.meshgrid(cells, cells, indexing="xy")).flatten(1)
            decoded.append(torch.cat([(raw[:, :2] + grid) * stride, raw[:, 2:4] * 8 * stride, raw[:, 4:]], 1))
        boxes, scores = torch.cat(decoded, 2).split([4, CLASSES], 1)
        boxes = boxes.transpose(1, 2)
        picture, label, box = Suppress.apply(boxes, scores).unbind(1)
        columns = picture[:, None].float(), boxes[picture, box], label[:, None].float()
        return torch.cat([*columns, scores[picture, label, box][:, None]], 1)


def calibrated(model: nn.Module, run: Callable[[], Any]) -> nn.Module:
    """One batch in training mode sets the batch norms, without which the activations vanish."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()
    with torch.no_grad():
        run()
    return model.eval()


def yolo(path: Path) -> None:
    model, images = Yolo(), torch.rand(2, 3, 640, 640)
    axes = {"images": {0: "batch"}, "detections": {0: "found"}}
    names = {"input_names": ["images"], "output_names": ["detections"], "dynamic_axes": axes}
    torch.onnx.export(calibrated(model, lambda: model(images)), (images,), path, dynamo=False, **names)


def ssdlite(path: Path) -> None:
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
    images = torch.rand(4, 3, 320, 320)
    calibrated(model, lambda: model.head(list(model.backbone(2 * images - 1).values())))
    names = {"input_names": ["images"], "output_names": ["boxes", "scores", "labels"]}
    torch.onnx.export(model, (images[:1],), path, dynamo=False, opset_version=17, **names)


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        torch.manual_seed(0)
        file = Path(sys.argv[1], f"{argument}.onnx")
        {"yolo": yolo, "ssdlite": ssdlite}[argument](file.with_suffix(".part"))
        file.with_suffix(".part").replace(file)
