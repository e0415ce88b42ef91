"""Put the images of a data set's column into its prompts."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from fastragen.data.cells import fold, is_blank, unpacked
from fastragen.data.images.pictures import (
    PLACE,
    Picture,
    is_bare_base64,
    is_pil_image,
    parts_of,
    picture_of,
    unwrapped,
)
from fastragen.data.messages import Messages, Observation, as_messages, joined, pictures_of, with_pictures
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.errors import UserError

AddImages = Callable[[Row, Observation], Observation]

_IMAGE_FILE = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?)\s*$", re.I)
_NUMPY_LIST = re.compile(r"\[('[^']*'\s+)+'[^']*'\]")
_NAMED_FOR_IMAGES = re.compile(r"(decoded)?(image|img|picture|photo|figure|diagram)s?(path|file|filename|url|\d)?s?")
_SPEAKS_OF_IMAGE = re.compile(r"\b(th(e|is|ese) (image|picture|photo|figure|diagram|chart)s?|shown|pictured)\b", re.I)
_SPEAKS_OF_MARKUP = re.compile(r"</image>|`|<image>\W{1,2}(tag|element)|\b(svg|xml|html|rss)\b", re.I)
_LOOKED_AT = 1000  # values, to tell what a column holds
_EMPTY = Picture(None, "")  # an image part without data


class ImageCells:
    """A table's images. Data whose prompts need images that cannot be shown is refused."""

    def __init__(self, table: Table, chosen: str | Literal[False] | None, task_gets_rows: bool = False) -> None:
        """With `chosen` at False, no column has any images. A task that gets the rows may show images by itself."""
        self._is_off = chosen is False
        self._key = f"{table.section}.image_column"
        columns = [table.column("image_column", chosen)] if chosen else []
        if chosen is None:
            usual = filter(None, map(table.find, ("image", "images")))
            columns = [column for column in usual if _holds(_is_an_image, table, column)]
        faults = {column: why for column in columns if (why := _all_missing(table, column))}
        self.columns = [column for column in columns if column not in faults]
        if faults and not self.columns:
            raise UserError(f"{' '.join(faults.values())} To train without them, set {self._key}=false.")
        # Addresses, or images under another name, may be a mere remark beside a text, such as a product's photo.
        self._unshown = None if columns or self._is_off or task_gets_rows else _unshown_column(table)
        self._first_cell_of: dict[str, Any] = {}  # by prompt

    def add_to(self, row: Row, prompt: Observation) -> Observation:
        """Return the prompt with its row's images."""
        messages = as_messages(prompt)
        if self.columns:
            values = next(filter(None, (_values(row, column) for column in self.columns)), [])
            try:
                messages = with_pictures(messages, [picture_of(value, row.image_name, row.folder) for value in values])
            except ValueError as error:
                raise row.error(f"{error} in {self.columns[0]!r}.") from None
        elif self._is_off:
            messages = [message | {"content": _without_empty_images(message["content"])} for message in messages]
        elif self.lacks_image(messages) or self._is_told_apart_by_image(row, messages):
            found = "no column of images was found"
            if self._unshown is not None:
                found = f"those in {self._unshown!r} are not shown"
            raise row.error(
                f"its prompt needs an image, but {found}. Set {self._key} to a column of files or bytes, as no address "
                f"is fetched. To train without images, set {self._key}=false."
            )
        return messages[0]["content"] if isinstance(prompt, str) else messages

    def lacks_image(self, messages: Messages) -> bool:
        """Whether a prompt has a place for an image, or speaks of one while the table has some that are not shown."""
        texts = [message["content"] for message in messages if message["role"] in ("system", "user")]
        if any(map(_has_a_place, texts)):
            return True
        return self._unshown is not None and not pictures_of(messages) and any(map(_SPEAKS_OF_IMAGE.search, texts))

    def _is_told_apart_by_image(self, row: Row, messages: Messages) -> bool:
        """Whether an earlier row asks the same of another image that is not shown."""
        if self._unshown is None or pictures_of(messages):
            return False
        cell = row.cells.get(self._unshown)
        question = "\n".join(message["content"] for message in messages if message["role"] != "assistant")
        return bool(self._first_cell_of.setdefault(question, cell) != cell)


def refuse_images(table: Table, chosen: Literal[False] | None, questions: Iterable[str]) -> None:
    """Refuse a table whose questions come with images, for a task that shows only text."""
    if chosen is False:
        return
    cells = ImageCells(table, chosen)
    if cells.columns or any(cells.lacks_image(as_messages(question)) for question in questions):
        raise UserError(
            f"The questions in {table.source} come with images, and this task shows only text. The task dataset shows "
            f"them. To train without them, set {table.section}.image_column=false."
        )


def _holds(is_wanted: Callable[[Any, Path], bool], table: Table, column: str) -> bool:
    """A column named `image` may well hold something else, such as the name of a container."""
    return any(is_wanted(unwrapped(value), row.folder) for row, value in _first_values(table, column))


def _unshown_column(table: Table) -> str | None:
    """Return a column that is named for images, and holds them or their addresses."""
    named = [column for column in table.columns if _NAMED_FOR_IMAGES.fullmatch(fold(column))]
    return next((name for name in named if _holds(_is_an_image, table, name) or _holds(_is_address, table, name)), None)


def _all_missing(table: Table, column: str) -> str | None:
    """Say so if none of a column's files is there. One missing file only costs its episodes."""
    paths = []
    for row, value in _first_values(table, column):
        if not isinstance(source := picture_of(value, "", row.folder).source, Path) or _is_a_file(source):
            return None
        paths.append(source)
    if not paths:
        return None
    return (
        f"The images in {column!r} of {table.source} are not there, such as {str(paths[0])!r:.200}. Their paths "
        "start from that file's folder."
    )


def _first_values(table: Table, column: str) -> Iterator[tuple[Row, Any]]:
    return islice(((row, value) for row in table.rows for value in _values(row, column)), _LOOKED_AT)


def _values(row: Row, column: str) -> list[Any]:
    cell = unpacked(row.cells.get(column))
    if isinstance(cell, str) and _NUMPY_LIST.fullmatch(cell):
        return re.findall(r"'([^']*)'", cell)
    return [value for value in (cell if isinstance(cell, list) else [cell]) if not is_blank(value)]


def _is_an_image(value: Any, folder: Path) -> bool:
    if not isinstance(value, str):
        return isinstance(value, bytes) or is_pil_image(value)
    if _is_address(value, folder):
        return False
    is_inline = value.startswith("data:image/") or is_bare_base64(value)
    return is_inline or bool(_IMAGE_FILE.search(value)) or _is_a_file(folder / value)


def _is_address(value: Any, _: Path) -> bool:
    return isinstance(value, str) and "://" in value[:10] and not value.startswith("file://")


def _is_a_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a text that is too long for a name)


def _has_a_place(text: str) -> bool:
    """Whether a text leaves room for an image. Past its start, <image> may be the tag of that name in SVG or RSS."""
    parts = parts_of(text)
    words = " ".join(part for part in parts if isinstance(part, str)).lstrip()
    return _EMPTY in parts or words.startswith(PLACE) or (PLACE in words and not _SPEAKS_OF_MARKUP.search(words))


def _without_empty_images(text: str) -> str:
    return joined(part for part in parts_of(text) if part != _EMPTY)
