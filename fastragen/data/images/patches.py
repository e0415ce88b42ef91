"""An image's tokens, which differ wherever the pixels do.

A processor writes the same placeholder for every part of every image. Here each is a negative id instead, made of a key
for the image and the part's number. So whatever compares token ids, as the forest, the KV cache and MI do, tells images
apart, and a pass that starts within an image still knows which part it has.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakValueDictionary

from fastragen.data.images.pictures import Picture
from fastragen.errors import ImageError

NUMBER_BITS = 16
_KEY_BITS = 63 - NUMBER_BITS

Grid = tuple[int, int]  # rows and columns of patches


@dataclass(frozen=True, eq=False)
class Shown:
    """A picture as one model's processor divides it. Make one only through `shown`."""

    picture: Picture
    placeholder: int  # the model's own id for a patch
    count: int  # of patches
    grid: Grid | None  # if its rotary positions go by row and column
    key: int

    def __reduce__(self) -> tuple[Any, ...]:
        return shown, (self.picture, self.placeholder, self.count, self.grid)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def put_into(self, tokens: Iterable[int]) -> list[int]:
        """Replace the first placeholders by this image's patches."""
        patches = (Patch(self, number) for number in range(self.count))
        return [next(patches, token) if token == self.placeholder else token for token in tokens]


class Patch(int):
    """One of an image's tokens. The image can be found from its id for as long as any list holds it."""

    image: Shown
    number: int

    def __new__(cls, image: Shown, number: int) -> Self:
        patch = super().__new__(cls, ~(image.key << NUMBER_BITS | number))
        patch.image = image
        patch.number = number
        return patch

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, (self.image, self.number)


_IN_USE: WeakValueDictionary[int, Shown] = WeakValueDictionary()


def shown(picture: Picture, placeholder: int, count: int, grid: Grid | None) -> Shown:
    """Return the one object that stands for these pixels, divided in this way."""
    if count > 1 << NUMBER_BITS:
        raise ImageError(f"{picture.name} makes {count:,} tokens, and the limit is {1 << NUMBER_BITS:,}.")
    digest = hashlib.sha256(repr((picture.digest, placeholder, count, grid)).encode()).digest()
    key = int.from_bytes(digest) % (1 << _KEY_BITS)
    image = _IN_USE.setdefault(key, Shown(picture, placeholder, count, grid, key))
    if image.picture.digest != picture.digest:
        raise ImageError(f"{picture.name} has the same key as another image, by a chance of one in 10¹⁴.")
    return image


def image_with(key: int) -> Shown:
    return _IN_USE[key]


def plain_ids(tokens: Iterable[int]) -> list[int]:
    """Return the ids as the model's own processor gives them."""
    return [token.image.placeholder if isinstance(token, Patch) else token for token in tokens]


def images_in(tokens: Sequence[int]) -> list[tuple[int, Shown]]:
    """Return each image, with the position of its first patch."""
    return [(at, token.image) for at, token in enumerate(tokens) if isinstance(token, Patch) and not token.number]
