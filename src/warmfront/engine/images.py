"""Images as a prompt's tokens.

A model has the same placeholder token for every image. Here each placeholder is a negative number
instead, taken from the image's digest. So whatever compares or hashes token ids also tells images
apart, be it an entry's key, a spare, a draft's source or a file's name.
"""

from hashlib import shake_256
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

IDENTIFYING_TOKENS = 4
"""So many of an image's tokens hold 124 bits of its digest. Fewer do not identify it."""


class Image(NamedTuple):
    """It is decoded only if a pass has to compute its tokens."""

    digest: str
    data: str
    """The file, in base64."""
    framing: str
    """The text that stands for it in a prompt, with one placeholder for each run of its tokens."""
    run_tokens: int
    tokens: int
    grid: tuple[int, int] | None = None
    """Its tokens' rows and columns, in a model whose positions have axes."""
    is_one_feed: bool = False
    """Whether its tokens all see each other, so that no pass may end among them."""


class PlacedImage(NamedTuple):
    image: Image
    positions: NDArray[np.intp]

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def stop(self) -> int:
        return int(self.positions[-1]) + 1


class ImageReader(Protocol):
    """One model's way with images. Safe to call from several threads."""

    placeholder: str
    follows_colon: bool
    """Whether an image that opens a turn takes the place of the space after the role."""

    def read(self, data: str) -> Image:
        """From the file's header alone. Raises `InputError`."""


def image_ids(digest: str, start: int, stop: int) -> list[int]:
    words = np.frombuffer(shake_256(digest.encode()).digest(4 * stop), "<u4")[start:]
    ids: list[int] = (-1 - (words >> 1).astype(np.int64)).tolist()
    return ids


def place_images(images: list[Image], ids: NDArray[np.int32]) -> list[PlacedImage]:
    """`images` are those of the prompt, in order."""
    if not images:
        return []
    ends = np.cumsum([image.tokens for image in images[:-1]], dtype=int)
    return list(map(PlacedImage, images, np.split(np.flatnonzero(ids < 0), ends)))
