"""Turns a JPEG, PNG or WebP into the bytes that a plan takes. This runs in helpers, under a cap on memory."""

import base64
import io
import re
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from service.errors import ApiError, BadRequest, TooLarge, quote
from service.frontend.helpers import cap_memory
from service.task import PictureFormat

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 8192 * 8192
MAX_SECONDS = 20.0
MAX_MEMORY = 2 << 30
"""Beside what the helper holds when it is idle."""
SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM....\0\0|II\*\0|MM\0\*|\0\0..ftyp", re.DOTALL)
"""Also of formats that are not read, so that they are refused as pictures and not as JSON."""
SIGNATURE_IN_BASE64 = re.compile(r"data:image/|/9j/|iVBORw0KGgo|UklGR|R0lGOD|AAAA.GZ0eX")
HOW_TO_SEND = "as the whole body, as with curl --data-binary @photo.jpg, or in base64 as `inputs`"
_LARGEST_RESIZED = 1 << 24
_FORMATS = ("JPEG", "PNG", "WEBP")


@cache
def prepare() -> None:
    """Load the decoders, and cap this process's memory for good."""
    from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin  # noqa: F401

    Image.MAX_IMAGE_PIXELS = None  # `decode` has a lower limit, and a clearer message.
    cap_memory(MAX_MEMORY)


def decode(content: bytes | str, form: PictureFormat) -> NDArray[np.uint8]:
    """`[1, height, width, channels]`, as transformers' pipelines make it: turned upright, with any alpha dropped.

    A `content` that is text is base64, bare or as a `data:` URL.
    """
    prepare()
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        if isinstance(content, str):
            content = base64.b64decode(content.rpartition(",")[2])
        picture: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise TooLarge(
                f"the picture is {picture.width} by {picture.height}, over the limit of {MAX_PIXELS} pixels; shrink it"
            )
        ImageOps.exif_transpose(picture, in_place=True)
        pixels = np.asarray(_middle(_in_mode(picture, "L" if form.channels == "L" else "RGB"), form))
    except ApiError:
        raise
    except MemoryError:
        raise TooLarge(f"the picture needs over {MAX_MEMORY} bytes to decode; shrink it") from None
    except UnidentifiedImageError:
        raise BadRequest(
            f"the picture is not a JPEG, PNG or WebP, or is damaged; convert it, and send it {HOW_TO_SEND}"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadRequest(f"the picture is damaged or cut short ({quote(str(error))}); send it {HOW_TO_SEND}") from None
    pixels = pixels.reshape(1, *form.crop, -1)
    return np.ascontiguousarray(pixels[..., ::-1]) if form.channels == "BGR" else pixels


def _in_mode(picture: "Image", mode: str) -> "Image":
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        picture = picture.point(lambda level: level / 257 + 0.5)
    picture.info.pop("transparency", None)
    return picture if picture.mode == mode else picture.convert(mode)


def _middle(picture: "Image", form: PictureFormat) -> "Image":
    if isinstance(form.resize, int):
        height, width = (form.resize * side // min(picture.size) for side in (picture.height, picture.width))
    else:
        height, width = form.resize
    top, left = (height - form.crop[0]) // 2, (width - form.crop[1]) // 2
    box = left, top, left + form.crop[1], top + form.crop[0]
    if height * width <= _LARGEST_RESIZED:
        return picture.resize((width, height), form.resample).crop(box)
    # All of a very thin picture would become huge. Resizing only its middle rounds some levels differently.
    across, down = picture.width / width, picture.height / height
    middle = box[0] * across, box[1] * down, min(box[2] * across, picture.width), min(box[3] * down, picture.height)
    return picture.resize(form.crop[::-1], form.resample, middle)
