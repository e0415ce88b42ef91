"""Stream the rows of a JSON, JSON Lines, CSV, TSV or Parquet file."""

from collections.abc import Iterator
from pathlib import Path

from fastragen.data.cells import is_blank
from fastragen.data.csv_files import csv_rows
from fastragen.data.json_rows import json_rows
from fastragen.data.rows import Row
from fastragen.data.text import LARGEST_FILE
from fastragen.errors import UserError, first_line, missing_extra

FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
DELIMITERS = {".csv": ",", ".tsv": "\t"}  # unless the file's content shows another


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
        rows = json_rows(path, is_log)
    else:
        raise UserError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(FORMATS)}.")
    return (row for row in rows if not all(map(is_blank, row.cells.values())))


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
