"""Read the rows of a JSON, JSON Lines, CSV, TSV or Parquet file."""

import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastragen.data.cells import is_blank
from fastragen.data.csv_files import csv_rows
from fastragen.data.rows import Row
from fastragen.data.text import LARGEST_FILE, read_lines, read_log_lines, read_text
from fastragen.errors import UserError, first_line, missing_extra

logger = logging.getLogger(__name__)

FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
DELIMITERS = {".csv": ",", ".tsv": "\t"}  # unless the file's content shows another

_DECODER = json.JSONDecoder()
_NEXT_VALUE = re.compile(r"[^\s\ufeff,]")
_JSON_LAYOUTS = "The file must hold one list of rows, or one row on each line."


def format_of(path: Path) -> str:
    """Return the file's suffix in lower case, behind any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, is_log: bool = False) -> Iterator[Row]:
    """Yield a file's rows, without blank ones.

    A log may be of any size, may have any name, and may end in a line that is cut off.
    """
    suffix = format_of(path)
    if suffix == ".parquet":
        rows = _parquet_rows(path, limit=None if is_log else LARGEST_FILE)
    elif suffix in DELIMITERS:
        rows = csv_rows(path, DELIMITERS[suffix])
    elif suffix in FORMATS or is_log:
        rows = _json_rows(path, is_log)
    else:
        raise UserError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(FORMATS)}.")
    return (row for row in rows if not all(map(is_blank, row.cells.values())))


def _json_rows(path: Path, is_log: bool) -> Iterator[Row]:
    """Stream JSON Lines, or read one JSON document whole. The first line tells which it is, whatever the suffix."""
    every_line = read_log_lines(path) if is_log else read_lines(path)
    unmarked = (line.removeprefix("\ufeff") for line in every_line)  # joined files may each have a byte-order mark
    lines = ((number, line) for number, line in enumerate(unmarked, 1) if line.strip())
    if (first := next(lines, None)) is None:
        return
    if first[1].lstrip().startswith("[") or first[1].endswith(("{\n", "[\n")):
        yield from _document_rows(path)
        return
    for number, line in itertools.chain([first], lines):
        try:
            yield from (Row(str(path), f"line {number}", cells) for cells in _parsed(line, f"{path}, line {number},"))
        except json.JSONDecodeError as error:
            problem = f"{path}, line {number}, is not valid JSON: {error.msg}."
            # A line that was written to its end and has a fault within it is a bad row, which must not be lost.
            is_unfinished = not line.endswith("\n") or error.pos >= len(line.rstrip())
            if not is_unfinished or next(lines, None):
                raise UserError(f"{problem} {_JSON_LAYOUTS}") from None
            if not is_log:
                raise UserError(f"{problem} The file seems cut off. Copy it again, or mend its end.") from None
            logger.warning("%s As the last line it may be cut off, and is left out.", problem)


def _document_rows(path: Path) -> Iterator[Row]:
    try:
        values = _parsed(read_text(path), str(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. {_JSON_LAYOUTS}") from None
    rows = (cells for value in values for cells in (value if isinstance(value, list) else [value]))
    for number, cells in enumerate(rows, 1):
        yield Row(str(path), f"row {number}", cells)


def _parsed(text: str, place: str) -> list[Any]:
    """Return the JSON values that follow one another in a text, as `jq` writes them and as joined files hold them."""
    values = []
    end = 0
    try:
        while start := _NEXT_VALUE.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise UserError(f"{place} is nested too deeply or holds too long a number.") from None
    return values


def _parquet_rows(path: Path, limit: int | None) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise missing_extra(f"Reading {path}", "data") from None
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            if limit is not None and size > limit:
                raise UserError(f"{path} unpacks to more than the limit of {limit >> 20:,} MiB. Use a part of it.")
            rows = (cells for batch in file.iter_batches(128, use_threads=False) for cells in batch.to_pylist())
            yield from (Row(str(path), f"row {number}", cells) for number, cells in enumerate(rows, 1))
    except (ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from None
