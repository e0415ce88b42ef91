"""One row of a user's file, which knows where it came from."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastragen.data.cells import Cells, unpacked
from fastragen.data.images.pictures import Picture, picture_of
from fastragen.data.messages import Messages, Observation, is_broken_chat, is_chat, read_conversation, without_nulls
from fastragen.errors import UserError, first_line

LONGEST_TEXT = 100_000


@dataclass(frozen=True, slots=True)
class Row:
    source: str
    place: str  # such as "line 12"
    cells: dict[str, Any]  # kept as Cells, so any letter case and `a.b` find a cell
    fault: str | None = None  # why it is not a row of data, whichever columns are wanted

    def __post_init__(self) -> None:
        if not isinstance(self.cells, dict):
            raise self.error(f"a row must be an object with named columns, not {self.cells!r:.60}.")
        object.__setattr__(self, "cells", Cells(self.cells))

    def check(self) -> None:
        """Raise if this is not a row of data."""
        if self.fault is not None:
            raise self.error(self.fault)

    def error(self, problem: str) -> UserError:
        """Return an error that names this row's file and place."""
        return UserError(f"{self.source}, {self.place}: {problem}")

    @property
    def folder(self) -> Path:
        """Where the paths of its images start from."""
        source = Path(self.source).expanduser().absolute()
        return source if source.is_dir() else source.parent

    @property
    def image_name(self) -> str:
        return f"an image of {self.source}, {self.place},"

    def has(self, column: str | None) -> bool:
        return column is not None and self.cells.get(column) not in (None, "")

    def text(self, column: str) -> str:
        """Return a cell that must hold text or a number, as stripped text."""
        value = self.cells.get(column)
        if value and isinstance(value, list | dict):
            part = next(iter(value)) if isinstance(value, dict) else 0
            raise self.error(
                f"{column!r} must be text or a number, not {value!r:.60}. A dot names a part, as in {column}.{part}."
            )
        is_nan = value != value
        if isinstance(value, bool) or not isinstance(value, str | int | float) or is_nan:
            raise self.error(f"{column!r} must be text or a number, not {value!r:.60}.")
        text = str(value).strip()
        if not 0 < len(text) <= LONGEST_TEXT:
            raise self.error(f"{column!r} has {len(text):,} characters, and must have 1 to {LONGEST_TEXT:,}.")
        return text

    def as_written(self, column: str, nullable: Collection[str] = ()) -> Any:
        """Return a cell without the nulls that Parquet and the Hub put for absent keys, unless those are `nullable`."""
        source = Path(self.source)
        is_columnar = source.suffix.lower() == ".parquet" or not source.expanduser().is_file()
        return without_nulls(self.cells.get(column), nullable) if is_columnar else self.cells.get(column)

    def messages(
        self, column: str, nullable: Collection[str] = (), rewrite: Callable[[Any], Any] = lambda cell: cell
    ) -> Messages:
        """Read a cell of chat messages. `rewrite` may first bring another layout into the usual one."""
        try:
            return read_conversation(rewrite(self.as_written(column, nullable)), self._picture)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.error(f"the messages in {column!r} cannot be read: {error}.") from None

    def _picture(self, value: Any) -> Picture:
        return picture_of(value, self.image_name, self.folder)

    def prompt(self, column: str) -> Observation:
        """Return a cell that must hold text or chat messages."""
        if is_broken_chat(self.cells.get(column)):
            raise self.error(f"{column!r} looks like chat messages, but is not JSON. Save it as JSON Lines or Parquet.")
        if not is_chat(self.cells.get(column)):
            return self.text(column)
        messages = self.messages(column)
        if messages[-1]["role"] == "assistant":
            raise self.error(f"the messages in {column!r} end with the assistant's, so there is nothing to reply to.")
        return messages

    def flag(self, column: str) -> bool:
        """Return a cell that must say yes or no, as JSON, a CSV file or a spreadsheet writes it."""
        value = self.cells.get(column)
        text = str(value).strip().lower()
        if text not in ("true", "yes", "1", "1.0", "false", "no", "0", "0.0"):
            raise self.error(f"{column!r} must be true or false, not {value!r:.60}.")
        return text in ("true", "yes", "1", "1.0")

    def nested(self, column: str) -> Any:
        """Return a cell that holds a list or an object. CSV files and some data sets store those as text."""
        value = unpacked(self.cells.get(column))
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise self.error(f"{column!r} must hold JSON, not {value!r:.60} ({first_line(error)}).") from None
