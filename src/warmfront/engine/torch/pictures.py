"""Image files: their limits, their size from the header, and their pixels."""

import binascii
import io
import warnings
from contextlib import suppress
from typing import Any

import PIL.Image

from warmfront.errors import InputError

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 200

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_HEADER_CHARS = 1 << 16
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_TOO_LARGE = f"it has more than {MAX_IMAGE_PIXELS:,} pixels"

# Our own limit is lower, and names the image.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


def upright_size(data: str) -> tuple[int, int]:
    """Width and height, without decoding any pixel."""
    if len(data) > MAX_IMAGE_BYTES * 4 // 3 + 4:
        raise InputError(f"it is larger than {MAX_IMAGE_BYTES >> 20} MB")
    picture = None
    if len(data) > _HEADER_CHARS:
        with suppress(InputError):  # Some headers are longer, and WebP is read whole.
            picture = _open(data[:_HEADER_CHARS])
    picture = picture or _open(data)
    width, height = picture.size
    if width * height > MAX_IMAGE_PIXELS:
        raise InputError(_TOO_LARGE)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
    return (height, width) if _orientation(picture) >= 5 else (width, height)


def decode(data: str) -> Any:
    """The first frame, upright."""
    picture = _open(data)
    orientation = _orientation(picture)
    try:
        picture.load()
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise InputError(f"its pixels cannot be decoded ({error})") from None
    turn = _TURNS.get(orientation)
    return picture.transpose(PIL.Image.Transpose[turn]) if turn else picture


def _open(data: str) -> Any:
    try:
        return PIL.Image.open(io.BytesIO(binascii.a2b_base64(data)), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise InputError(_TOO_LARGE) from None
    except (OSError, ValueError):
        raise InputError("it is not a PNG, JPEG, WebP or GIF file in base64") from None


def _orientation(picture: Any) -> int:
    """As the header states it. Pillow's own `getexif` would decode a PNG to look further."""
    with suppress(Exception):  # Cameras write all sorts of damaged EXIF, which viewers ignore.
        exif = PIL.Image.Exif()
        exif.load(picture.info.get("exif", b""))
        return int(exif[_ORIENTATION]) if exif[_ORIENTATION] in _TURNS else 1
    return 1
