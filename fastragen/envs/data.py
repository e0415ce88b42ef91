"""Rows of a data set, from a local file or the Hugging Face Hub."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from fastragen.errors import UserError, first_line
from fastragen.text import read_text

Row = dict[str, Any]

_FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_DEFAULT_SUBSETS = {"openai/gsm8k": "main"}  # it has two, and names no default
_NEEDS_EXTRA = "needs the `data` extra: run `pip install datasets`."


def read_rows(source: str, subset: str | None = None, split: str = "train") -> list[Row]:
    """`subset` and `split` apply to a Hub data set, or to a folder laid out like one."""
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_file():
        rows = _read_file(path, suffix)
    elif path.is_dir():
        rows = _read_data_set(str(path), subset, split)
    elif suffix not in _FORMATS and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        rows = _read_data_set(source, subset, split)
    else:
        raise UserError(f"There is no data file {path.absolute()}. Give a file, or a Hub name such as openai/gsm8k.")
    if not rows:
        raise UserError(f"{source} holds no rows.")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise UserError(f"{source}, row {number}, must be an object with named columns, not {row!r:.60}.")
    return rows


def _read_file(path: Path, suffix: str) -> list[Any]:
    if suffix not in _FORMATS:
        raise UserError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(_FORMATS)}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    return _read_csv(path, text) if suffix in (".csv", ".tsv") else _read_json(path, text)


def _read_json(path: Path, text: str) -> list[Any]:
    """One array, or objects one after another. Files of both kinds go by both names."""
    decoder, space = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    values, position = [], 0
    while (position := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
        values.append(value)
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _read_csv(path: Path, text: str) -> list[Row]:
    text = text.lstrip("\n")
    if declared := re.match(r"sep=(.)\n", text):  # Excel's way to name the delimiter
        delimiter, text = declared[1], text[declared.end() :]
    else:
        delimiter = max(",;\t|", key=text.partition("\n")[0].count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells)]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from None
    header = [name.strip() for name in lines[0][1]] if lines else []
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    for number, cells in lines[1:]:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{path}, line {number}, has {len(cells)} cells under a header of {len(header)}. "
                f"Put the column names on the first line, and quote any text that holds {delimiter!r}."
            )
    return [dict(zip(header, cells, strict=False)) for _, cells in lines[1:]]


def _read_parquet(path: Path) -> list[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise UserError(f"Reading {path} {_NEEDS_EXTRA}") from None
    try:
        return parquet.read_table(path).to_pylist()
    except (ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _read_data_set(name: str, subset: str | None, split: str) -> list[Row]:
    try:
        from datasets import load_dataset
    except ImportError:
        raise UserError(f"{name} is not a local file, and loading it as a data set {_NEEDS_EXTRA}") from None
    try:
        return load_dataset(name, subset or _DEFAULT_SUBSETS.get(name), split=split).to_list()
    except Exception as error:  # the library has no common base class for these
        raise UserError(
            f"Loading {name} as a data set failed with {first_line(error)}\n"
            "Check env.data, env.subset and env.split, or download the data and give its path."
        ) from error
