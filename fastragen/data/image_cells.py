"""Put the images of a data set's column into its prompts."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from fastragen.data.cells import is_blank, unpacked
from fastragen.data.images import PLACE, Picture, is_bare_base64, is_pil_image, joined, parts_of, picture_of, unwrapped
from fastragen.data.messages import Observation, as_messages, with_pictures
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.errors import UserError

logger = logging.getLogger(__name__)

AddImages = Callable[[Row, Observation], Observation]

_IMAGE_FILE = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?)\s*$", re.I)
_NUMPY_LIST = re.compile(r"\[('[^']*'\s+)+'[^']*'\]")
_LOOKED_AT = 1000  # values, to tell what a column holds
_EMPTY = Picture(None, "")  # an image part without data


class ImageCells:
    def __init__(self, table: Table, chosen: str | Literal[False] | None) -> None:
        """With `chosen` at False, no column has any images."""
        self._is_off = chosen is False
        self._has_warned = False
        self._key = f"{table.section}.image_column"
        self._columns = [table.column("image_column", chosen)] if chosen else []
        if chosen is None:
            usual = filter(None, map(table.find, ("image", "images")))
            self._columns = [column for column in usual if _holds_images(table, column)]
        self._missing = {column: why for column in self._columns if (why := _all_missing(table, column))}
        if chosen and self._missing:
            raise self._refusal()
        # File names beside a text may be a mere remark, unless a prompt has a place for the images.
        for column, why in self._missing.items():
            self._columns.remove(column)
            logger.warning("%s So the model is shown none. To say that this is meant, set %s=false.", why, self._key)

    def add_to(self, row: Row, prompt: Observation) -> Observation:
        """Return the prompt with its row's images."""
        messages = as_messages(prompt)
        if self._columns:
            values = next(filter(None, (_values(row, column) for column in self._columns)), [])
            try:
                messages = with_pictures(messages, [picture_of(value, row.image_name, row.folder) for value in values])
            except ValueError as error:
                raise row.error(f"{error} in {self._columns[0]!r}.") from None
        elif self._is_off:
            messages = [message | {"content": _without_empty_images(message["content"])} for message in messages]
        elif self._missing and any(map(_has_a_place, messages)):
            raise self._refusal()
        elif not self._has_warned and any(PLACE in part for part in _texts(messages)):
            self._has_warned = True
            logger.warning(
                "%s, %s has %s in its prompt, but no column of images was found. Name it in %s, or set that to false.",
                *(row.source, row.place, PLACE, self._key),
            )
        return messages[0]["content"] if isinstance(prompt, str) else messages

    def _refusal(self) -> UserError:
        return UserError(f"{' '.join(self._missing.values())} To train without them, set {self._key}=false.")


def _holds_images(table: Table, column: str) -> bool:
    """A column of this name may well hold something else, such as the name of a container."""
    found = [(row, unwrapped(value)) for row, value in _first_values(table, column)]
    addresses = [isinstance(value, str) and value.startswith(("http://", "https://")) for _, value in found]
    if any(
        _is_an_image(value, row.folder) for (row, value), is_url in zip(found, addresses, strict=True) if not is_url
    ):
        return True
    if any(addresses):
        logger.warning("%r holds addresses. Nothing is fetched, so the model is shown no images.", column)
    return False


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
    is_inline = value.startswith("data:image/") or is_bare_base64(value)
    return is_inline or bool(_IMAGE_FILE.search(value)) or _is_a_file(folder / value)


def _is_a_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a text that is too long for a name)


def _texts(messages: list[dict[str, Any]]) -> list[str]:
    return [part for message in messages for part in parts_of(message["content"]) if isinstance(part, str)]


def _has_a_place(message: dict[str, Any]) -> bool:
    return any(PLACE in part if isinstance(part, str) else part == _EMPTY for part in parts_of(message["content"]))


def _without_empty_images(text: str) -> str:
    return joined(part for part in parts_of(text) if part != _EMPTY)
