"""An image classifier's task: how a picture is resized on the host, and scaled in the plan."""

from dataclasses import replace

import numpy as np
import onnx

from service.errors import BadRequest, quote
from service.supervisor.planning_child.tasks.configuration import Folder, NoTask, PreprocessorConfig, Size
from service.supervisor.planning_child.tasks.draft import Draft
from service.supervisor.planning_child.tasks.graph import names_of, sizes_of
from service.task import PICTURE, PictureFormat

_FILE = "preprocessor_config.json"
_SQUARE = ("Beit", "DeiT", "ViT")
"""The families of processors for which a size of one number is a square's side."""
_SHORTER_SIDE = ("Bit", "CLIP", "ConvNext", "MobileNetV1", "MobileNetV2", "MobileViT")
_CONVNEXT_CROPS_BELOW = 384
_ASSUMED_SIDE = 224


def draft_picture(draft: Draft, folder: Folder) -> None:
    graph, options = draft.graph, draft.options
    ((name, value),) = graph.inputs.items()
    logits = [output for output in ("logits", *graph.outputs) if output in graph.outputs]
    logits = [output for output in logits if len(sizes_of(graph.outputs[output])) in (0, 2)]
    if _FILE not in folder:
        raise NoTask(f"the upload has no {_FILE}, which says how pictures are resized and scaled; send it as a `file`")
    if options.task not in ("auto", "classify") or options.pooling != "auto":
        raise NoTask("a model of pictures can only classify; drop the options task and pooling")
    if not logits or logits[0] == "pooler_output":
        raise NoTask("the model has no output of logits as [batch, labels]; export it for image-classification")
    config = folder.read(_FILE, PreprocessorConfig)
    family = config.image_processor_type or config.feature_extractor_type or ""
    family = family.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if family and family not in _SQUARE + _SHORTER_SIDE:
        draft.notes.append(f"the processor {quote(family)} is not known, so only its sizes, mean and deviation apply")
    _, channels, height, width = sizes_of(value)
    if (channels := channels or 3) not in (1, 3):
        raise NoTask(f"the input {quote(name)} has {channels} channels; export it as [batch, 1 or 3, height, width]")
    resize, crop = _sizes(config, family, (height or _ASSUMED_SIDE, width or _ASSUMED_SIDE), draft.notes)
    if (height or crop[0], width or crop[1]) != crop:
        raise BadRequest(f"{_FILE} makes pictures of {crop}, but the model takes {(height, width)}; correct its size")
    factor, offset = _scaling(config, family, channels, draft.notes)

    graph.add_input(PICTURE, onnx.TensorProto.UINT8, like=name, sizes=[*crop, channels])
    flipped = family == "MobileViT" if config.do_flip_channel_order is None else config.do_flip_channel_order
    graph.add("ScalePicture", PICTURE, factor, offset, output=name, type=value.type.tensor_type.elem_type)
    batch = names_of(value, 0)
    graph.remove_input(name)

    def only_batch(sizes: dict[str, int]) -> dict[str, int]:
        return {f"{PICTURE}.0": size for dimension, size in sizes.items() if dimension in batch}

    hot = tuple(filter(None, map(only_batch, options.hot))) if sizes_of(value)[0] is None else ()
    draft.options = replace(options, max=only_batch(options.max), hot=hot, pad=())
    draft.picture = PictureFormat(resize, crop, config.resample, "L" if channels == 1 else "BGR" if flipped else "RGB")
    draft.result = graph.add("Float", logits[0])


def _sizes(
    config: PreprocessorConfig, family: str, otherwise: tuple[int, int], notes: list[str]
) -> tuple[int | tuple[int, int], tuple[int, int]]:
    """`PictureFormat.resize` and `crop`."""
    convnext = family == "ConvNext" or (not family and config.crop_pct is not None)
    crops = config.do_center_crop is not False and config.crop_size is not None
    resize = _size(config.size, square=not convnext and family not in _SHORTER_SIDE) if config.do_resize else None
    if isinstance(resize, int) and convnext:
        cut = resize < _CONVNEXT_CROPS_BELOW
        return int(resize / (config.crop_pct or 224 / 256)) if cut else (resize, resize), (resize, resize)
    if resize is None:
        notes.append(f"{_FILE} gives no size, so pictures are resized to {otherwise[0]} by {otherwise[1]}")
        return otherwise, otherwise
    whole = (resize, resize) if isinstance(resize, int) else resize
    crop = _size(config.crop_size, square=True) if crops else None
    if not isinstance(crop, tuple):
        if isinstance(resize, int):
            notes.append(f"{_FILE} gives no crop, so the middle square of each picture is assumed")
        return resize, whole
    if crop[0] > whole[0] or crop[1] > whole[1]:
        raise NoTask(f"{_FILE} crops {crop} out of {whole}, and pictures are not padded; lower its crop_size")
    return resize, crop


def _size(size: int | Size | None, square: bool) -> int | tuple[int, int] | None:
    if isinstance(size, Size):
        return (size.height, size.width) if size.height and size.width else size.shortest_edge
    return (size, size) if size and square else size


def _scaling(config: PreprocessorConfig, family: str, channels: int, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """What each channel's bytes are multiplied by, and what is then added."""
    mean, deviation = np.zeros(1), np.ones(1)
    if family != "MobileViT" if config.do_normalize is None else config.do_normalize:
        if config.image_mean is None or config.image_std is None:
            notes.append(f"{_FILE} lacks image_mean or image_std, so 0.5 is assumed")
        mean, deviation = (np.ravel(0.5 if given is None else given) for given in (config.image_mean, config.image_std))
    if not ({mean.size, deviation.size} <= {1, channels} and deviation.all()):
        raise BadRequest(f"{_FILE} needs {channels} numbers in image_mean and image_std, the latter not 0; correct it")
    return (config.rescale_factor if config.do_rescale else 1) / deviation, -mean / deviation
