"""Put the images of a data set's column into its prompts."""

import logging
from collections.abc import Callable
from typing import Any, Literal

from fastragen.data.cells import is_blank, unpacked
from fastragen.data.images import is_pil_image, picture_of
from fastragen.data.messages import Observation, as_messages, with_pictures
from fastragen.data.rows import Row
from fastragen.data.tables import Table

logger = logging.getLogger(__name__)

AddImages = Callable[[Row, Observation], Observation]

_IMAGE_FILES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")


def image_reader(table: Table, chosen: str | Literal[False] | None) -> AddImages:
    """Return a function that adds a row's images to its prompt. With `chosen` at False, no column has any."""
    column = table.column("image_column", chosen) if chosen else _usual_column(table) if chosen is None else None

    def add_images(row: Row, prompt: Observation) -> Observation:
        values = [] if column is None else _values(row, column)
        pictures = [picture_of(value, row.image_name, row.folder) for value in values]
        if not pictures:
            return prompt
        try:
            messages = with_pictures(as_messages(prompt), pictures)
        except ValueError as error:
            raise row.error(f"{error} in {column!r}.") from None
        return messages[0]["content"] if isinstance(prompt, str) else messages

    return add_images


def _usual_column(table: Table) -> str | None:
    """A column of this name may well hold something else, such as the name of a container."""
    for column in filter(None, map(table.find, ("image", "images"))):
        first = next((values[0] for row in table.rows if (values := _values(row, column))), None)
        if isinstance(first, str) and first.startswith(("http://", "https://")):
            logger.warning("%r holds addresses. Nothing is fetched, so the model is shown no images.", column)
        elif _is_an_image(first):
            return column
    return None


def _values(row: Row, column: str) -> list[Any]:
    cell = unpacked(row.cells.get(column))
    return [value for value in (cell if isinstance(cell, list) else [cell]) if not is_blank(value)]


def _is_an_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("data:image/") or value.strip().lower().endswith(_IMAGE_FILES)
    if isinstance(value, dict):
        return bool(value.get("bytes")) or _is_an_image(value.get("path") or value.get("image"))
    return isinstance(value, bytes) or is_pil_image(value)
