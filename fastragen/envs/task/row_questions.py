"""What a row asks when the user's code reads it, as an agent or a TRL class does. Any of its cells may matter."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fastragen.data.cells import Cells, is_blank, unpacked
from fastragen.data.images.pictures import SUFFIXES, Picture, is_bare_base64, picture_of, unwrapped
from fastragen.data.messages import is_chat
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.task.data import whole_text
from fastragen.envs.task.splits import Question, wordings_of

QUESTION_NAMES = ("question", "prompt", "query", "problem")
_OTHER_QUESTION_NAMES = ("problem_statement", "messages")
_PARTS_OF_A_QUESTION = ("task", "goal", "instruction", "input", "text")  # together, as Alpaca's two are
_IMAGE_SUFFIXES = (*SUFFIXES.values(), ".jpeg", ".jfif", ".tif")
# Such as id, task_id, exampleId, and the index that pandas saves with no name.
_ID = re.compile(r"(?i:(?:^|[\W_])(?:id|qid|uid|uuid|idx|index)|^unnamed: \d+|^)$|[a-z](?:Id|ID)$")


class RowQuestions:
    """Finds the columns that hold a table's questions. Rows that these do not tell apart are compared whole."""

    def __init__(self, table: Table, question_column: str | None, family_column: str | None) -> None:
        self._family = family_column and table.column("family_column", family_column)
        self._is_named = question_column is not None
        every = tuple(sorted(filter(None, table.columns)))
        if question_column is None:
            alone = filter(None, map(table.find, (*QUESTION_NAMES, *_OTHER_QUESTION_NAMES)))
            self._asking = [[column] for column in alone] + [list(filter(None, map(table.find, _PARTS_OF_A_QUESTION)))]
        else:
            self._asking = [[table.column("question_column", question_column)]]
        without_ids = tuple(column for column in every if not _is_an_id(table, column))
        # If the rows all ask the same, or have only one-word labels, the code may look its task up by an id.
        columns = next(filter(None, self._asking), [])
        asked = {"".join(repr(row.cells.get(column)) for column in columns) for row in table.rows}
        asks_several = len(asked) > 1 and any(" " in text for text in asked)
        self._columns = (without_ids,) if asks_several else (without_ids, every)
        if not columns:
            self._asking = [[column for column in every if _holds_sentences(table, column)]]

    def read(self, row: Row, lot: str, shown: Iterable[Picture] = ()) -> Question:
        """Return a row's question. `shown` are its prompt's images. Its family, if any, is used as its `lot`."""
        pictures = list(shown)
        listed = [listing(row, columns, pictures) for columns in self._columns]
        asked = [wording for columns in self._asking for wording in _wordings(row, columns) if wording.strip()]
        family = row.text(self._family) if self._family else None
        wordings = (*(asked or ([""] if pictures else [])), *([] if asked and self._is_named else listed))
        return Question(wordings, tuple(dict.fromkeys(pictures)), family or lot, family, self._columns)


def listing(row: Row, columns: Iterable[str], pictures: list[Picture]) -> str:
    """Return these cells as one text, however their file has stored them. Their images are added to `pictures`."""
    texts = {column: _text(row.cells.get(column), row, pictures) for column in columns}
    return "\n".join(f"{column}: {text}" for column, text in texts.items() if text)


def agents_lots(table: Table) -> Callable[[Row], str]:
    """Return a function that gives a row's lot: its question, if most rows have one of their own, or else its cells."""
    column = table.find(*QUESTION_NAMES) or ""

    def question(row: Row) -> str | None:
        cell = row.cells.get(column)
        return whole_text(row.messages(column)) if is_chat(cell) else cell if isinstance(cell, str) else None

    questions = table.each(question)
    if None not in questions and 2 * len(set(questions)) > len(questions):
        return lambda row: str(question(row))
    return lambda row: repr(sorted((name, cell) for name, cell in row.cells.items() if name))


def _is_an_id(table: Table, column: str) -> bool:
    return bool(_ID.search(column)) and len({repr(row.cells.get(column)) for row in table.rows}) == len(table.rows)


def _holds_sentences(table: Table, column: str) -> bool:
    """Whether most of a column's cells are texts of three words or more, as no id or label is."""
    cells = (row.cells.get(column) for row in table.rows)
    return 2 * sum(isinstance(cell, str) and len(cell.split(maxsplit=2)) > 2 for cell in cells) > len(table.rows)


def _wordings(row: Row, columns: list[str]) -> tuple[str, ...]:
    """Messages are read up to the last of the user's, as any reply behind that is no part of the question."""
    if len(columns) == 1 and is_chat(cell := row.cells.get(columns[0])):
        listed = [Cells(unpacked(own)) for own in ([cell] if isinstance(cell, dict) else unpacked(cell))]
        messages = [{"role": str(own["role"]).lower(), "content": _as_asked(own.get("content"), row)} for own in listed]
        last = max((number for number, own in enumerate(messages, 1) if own["role"] == "user"), default=None)
        return wordings_of(messages[:last])
    return ("\n".join(_as_asked(row.cells.get(column), row) for column in columns),)


def _as_asked(value: Any, row: Row) -> str:
    """Return a question's words. A text stays as it is written, even if it could be read as JSON."""
    return value if isinstance(value, str) and _picture(value, row) is None else _text(value, row, [])


def _text(value: Any, row: Row, pictures: list[Picture]) -> str:
    """Return a cell's values as text, and add its images to `pictures`."""
    value = unpacked(value)
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # as the Hub stores an image
        value = unwrapped(value)
    if (picture := _picture(value, row)) is not None:
        pictures.append(picture)
        return ""
    if isinstance(value, dict):
        texts = {str(key): _text(item, row, pictures) for key, item in value.items()}
        if texts.get("type") in ("text", "image", "image_url"):  # a message's part
            return " ".join(text for key, text in texts.items() if key != "type")
        return " ".join(f"{key}: {text}" for key, text in sorted(texts.items()) if text)
    if isinstance(value, list):
        return " ".join(_text(item, row, pictures) for item in value)
    return "" if is_blank(value) else str(value)


def _picture(value: Any, row: Row) -> Picture | None:
    """Return the image that a value holds or names. The user's code may open a path from the working directory."""
    if isinstance(value, bytes) or (isinstance(value, str) and (value.startswith("data:") or is_bare_base64(value))):
        return picture if (picture := picture_of(value, row.image_name)).source is not None else None
    if isinstance(value, str) and value[-8:].strip().lower().endswith(_IMAGE_SUFFIXES):
        for folder in (row.folder, Path.cwd()):
            picture = picture_of(value, row.image_name, folder)
            if isinstance(picture.source, Path) and os.path.isfile(picture.source):  # noqa: PTH113 (for long texts)
                return picture
    return None
