"""Images, and text that has images in it. Pillow is imported only once there is one.

Text without images is a plain `str`, which `data/messages.py` handles without calling this module.
"""

import base64
import hashlib
import io
import posixpath
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from fastragen.errors import ImageError, UserError, first_line, missing_extra

MOST_PIXELS = 4096 * 4096
MOST_BYTES = 64 << 20
PLACE = "<image>"  # stands for an image in text, as in verl's and LLaVA's data sets
SUFFIXES = {"PNG": ".png", "JPEG": ".jpg", "WEBP": ".webp", "GIF": ".gif", "BMP": ".bmp", "TIFF": ".tiff"}


@dataclass(frozen=True)
class Picture:
    """An image's file. It is read when a model is first shown it, so a fault costs only the episodes that show it."""

    source: bytes | Path | None = field(repr=False)
    name: str = field(compare=False)  # for error messages
    fault: str | None = None  # one that is known without reading it
    known_digest: str | None = field(default=None, compare=False)
    written: str = field(default="", compare=False, repr=False)  # as its row names it

    def __deepcopy__(self, _: Any) -> Self:
        return self

    @property
    def identity(self) -> str:
        """A name that takes no reading or decoding, and stays when the data set moves. A copy may have another."""
        return hashlib.sha256(self.source).hexdigest() if isinstance(self.source, bytes) else self.written

    @property
    def digest(self) -> str:
        """A hash of the pixels."""
        if self.known_digest is None:  # before Python 3.12, `cached_property` would let only one thread decode
            with self._explaining_failure():
                object.__setattr__(self, "known_digest", _digest_of(self.file()))
        return str(self.known_digest)

    @cached_property
    def file_name(self) -> str:
        with self._explaining_failure():
            kind = _open(self.file()).format
        return self.digest + SUFFIXES.get(kind, ".jpg")  # Pillow has a name of its own for some cameras' JPEG

    def file(self) -> bytes:
        with self._explaining_failure():
            if self.fault is not None or self.source is None:
                raise ValueError(self.fault or "it has no data, and the row has no image for it")
            if isinstance(self.source, Path) and not self.source.is_file():
                raise ValueError(f"there is no file {self.source}")
            size = len(self.source) if isinstance(self.source, bytes) else self.source.stat().st_size
            if size > MOST_BYTES:
                raise ValueError(f"it has {size >> 20} MiB, and the limit is {MOST_BYTES >> 20}")
            return self.source if isinstance(self.source, bytes) else self.source.read_bytes()

    def pixels(self) -> Any:
        """Return a PIL image in RGB, as a viewer would show it."""
        with self._explaining_failure():
            return _as_shown(_open(self.file()))

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise missing_extra("An image", "vision") from None
        except ImageError:
            raise
        except Exception as error:  # a decoder can raise anything on a damaged file
            raise ImageError(f"{self.name} cannot be used: {_cause(error)}.") from None


class Illustrated(str):
    """Text with images. As a string it has `PLACE` for each, and string methods drop them: use `messages.joined`."""

    parts: tuple[str | Picture, ...]

    def __new__(cls, parts: tuple[str | Picture, ...]) -> Self:
        text = super().__new__(cls, "".join(part if isinstance(part, str) else PLACE for part in parts))
        text.parts = parts
        return text

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Illustrated, (self.parts,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Illustrated) and self.parts == other.parts

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.parts)

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]

    def with_text_changed(self, change: Callable[[str], str]) -> str:
        return illustrate(change(part) if isinstance(part, str) else part for part in self.parts)


def picture_of(value: Any, name: str, folder: Path | None = None) -> Picture:
    """Take a PIL image, a file's bytes, a data URL, a `Path`, or the `bytes` and `path` that Hub data sets have.

    Text names a file only if a `folder` is given, so that no request or server can have one read. Nothing is fetched.
    """
    if isinstance(value := unwrapped(value), Picture):
        return value
    written = posixpath.normpath(value[:1000].strip().replace("\\", "/")) if isinstance(value, str) else ""
    try:
        return Picture(_source_of(value, folder), name, written=written)
    except Exception as error:  # PIL reads a file only when its pixels are needed, which is now
        return Picture(None, name, _cause(error), written=written)


def illustrate(items: Iterable[str | Picture], separator: str = "") -> str:
    """Join texts and images. Without an image, the result is a plain string."""
    flat: list[str | Picture] = []
    for item in items:
        flat += [separator, *(parts_of(item) if isinstance(item, str) else [item])]
    parts: list[str | Picture] = []
    for is_text, run in groupby(filter(None, flat[1:]), lambda part: isinstance(part, str)):
        members = list(run)
        parts += ["".join(map(str, members))] if is_text else members
    return Illustrated(tuple(parts)) if any(isinstance(part, Picture) for part in parts) else "".join(map(str, parts))


def parts_of(text: str) -> tuple[str | Picture, ...]:
    return text.parts if isinstance(text, Illustrated) else (text,)


def filled(texts: Sequence[str], pictures: Sequence[Picture]) -> list[str] | None:
    """Put the pictures, in order, at each `PLACE` and each image without data. Return None if there is none."""
    empty = Picture(None, "")
    with_places = [illustrate(_with_places(part, empty) for part in parts_of(text)) for text in texts]
    places = sum(parts_of(text).count(empty) for text in with_places)
    if not places:
        return None
    if places != len(pictures):
        raise ValueError(f"the text has {places} places for an image, but there are {len(pictures)} images")
    left = iter(pictures)
    return [illustrate(next(left) if part == empty else part for part in parts_of(text)) for text in with_places]


def pixel_keys(pictures: Iterable[Picture]) -> dict[Picture, str]:
    """Return a key for each picture, which is the same for those that look the same, however they are stored."""

    def key_of(picture: Picture) -> str:
        with suppress(UserError):  # a damaged image costs only the episodes that show it
            return picture.digest
        return _file_hash(picture) or picture.written

    distinct = list(dict.fromkeys(pictures))
    return dict(zip(distinct, _on_threads(key_of, distinct), strict=True))


def files_digest(pictures: Iterable[Picture]) -> str | None:
    """Return a hash of the files that these pictures name, or None if none names one. Their order does not matter."""
    named = [picture for picture in dict.fromkeys(pictures) if isinstance(picture.source, Path)]
    files = sorted(zip((picture.written for picture in named), _on_threads(_file_hash, named), strict=True))
    return hashlib.sha256(repr(files).encode()).hexdigest() if named else None


def is_pil_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def unwrapped(value: Any) -> Any:
    """Return the image that an object holds, under any of the usual keys."""
    while isinstance(value, dict):
        value = next(filter(None, map(value.get, ("bytes", "path", "url", "image", "image_url"))), None)
    return value


def is_bare_base64(text: str) -> bool:
    """Whether it begins as a PNG, JPEG, WebP or GIF file does in base64."""
    return len(text) > 60 and text.startswith(("iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD"))


def _file_hash(picture: Picture) -> str:
    try:
        return hashlib.sha256(picture.file()).hexdigest()
    except ImageError:
        return ""


def _on_threads(read: Callable[[Picture], str], pictures: Sequence[Picture]) -> list[str]:
    """Reading, decoding and hashing all let other threads run."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(read, pictures))


def _source_of(value: Any, folder: Path | None) -> bytes | Path | None:
    if value is None or isinstance(value, bytes | Path):
        return value
    if is_pil_image(value):  # copied, since a task may go on drawing on it
        file = io.BytesIO()
        _as_shown(value).save(file, "PNG", compress_level=1)
        return file.getvalue()
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.60} is not an image")
    header, is_base64, data = value.partition(";base64,")
    if (is_base64 and header.startswith("data:")) or is_bare_base64(value):
        return base64.b64decode("".join((data if is_base64 else value).split()), validate=True)
    path = value.strip().removeprefix("file://").replace("\\", "/")
    if folder is None or "://" in path:
        raise ValueError(f"{value!r:.80} is not a data URL in base64, and nothing is fetched")
    return folder / Path(path).expanduser()


def _with_places(part: str | Picture, empty: Picture) -> str | Picture:
    if isinstance(part, Picture):
        return part
    first, *rest = part.split(PLACE)
    return illustrate([first, *(illustrate([empty, after]) for after in rest)])


def _open(file: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(io.BytesIO(file), formats=list(SUFFIXES))
    except UnidentifiedImageError:
        raise ValueError(f"it is not a whole file in one of the formats {', '.join(SUFFIXES)}") from None


def _as_shown(image: Any) -> Any:
    """Turn an image upright, and put anything transparent on white. Its size is checked before it is decoded."""
    from PIL import Image, ImageOps

    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise ValueError(f"it has {image.width:,} × {image.height:,} pixels, and the limit is {MOST_PIXELS:,} in all")
    if image.mode in ("I", "F"):
        raise ValueError(f"its mode is {image.mode}, which does not say what value is white. Convert it to 8 bits")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it to 255
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@lru_cache(maxsize=16)  # a group's episodes bring the same file, each in a picture of its own
def _digest_of(file: bytes) -> str:
    image = _as_shown(_open(file))
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]


def _cause(error: Exception) -> str:
    return (str(error) if type(error) is ValueError else first_line(error)).rstrip(".")
