"""Read the rows of a CSV or TSV file, and tell them from what else people keep in a sheet."""

import csv
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fastragen.data.csv_header import find_header
from fastragen.data.csv_records import read_records
from fastragen.data.rows import Row
from fastragen.data.text import LARGEST_FILE
from fastragen.errors import UserError

logger = logging.getLogger(__name__)

_SUMMARY_LABEL = re.compile(
    r"((grand |sub[ -]?)?totals?( [a-z]+(?=:?$))?|sum|average|avg|mean|count|summe|gesamt|totale|итого|合计|总计|合計)"
    r"\W*(\(.*\))?",
    re.I,
)
_FIGURE = re.compile(r"[\W\d]*|=.*")  # or a formula


def csv_rows(path: Path, default_delimiter: str, chosen: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(LARGEST_FILE - 1)
    header = find_header(path, default_delimiter, chosen)
    if header.has_title:
        logger.warning("%s has its column names on line %d. The text above them is left out.", path, header.line)
    records = read_records(path, header)
    names = next(records).cells
    filled = (record for record in records if any(record.cells) and record.cells != ["```"])  # or a Markdown fence
    count = 0
    for record, following in itertools.pairwise(itertools.chain(filled, [None])):
        assert record is not None
        if repeated := _repeated_header(record.cells, names):
            names = repeated
            continue
        if any(record.cells[len(names) :]):
            raise UserError(
                f"{path}, line {record.line}, has {len(record.cells)} cells under the {len(names)} of the header on "
                f"line {header.line}. Name every column, and quote any text that holds {header.delimiter!r}. Remove "
                "any title above the names."
            )
        fault = None
        if label := _summary_label(record.cells, names, is_last=following is None):
            fault = f"this row, {label!r}, seems to sum up the others. Remove it."
        count += 1
        yield Row(str(path), f"line {record.line}", dict(zip(names, record.cells, strict=False)), fault)
    if not count:
        raise UserError(f"{path} holds no rows.")


def _repeated_header(cells: list[str], names: list[str]) -> list[str] | None:
    """Return the columns in their new order, if a record repeats the header, as where files were joined."""
    first = cells[0].removeprefix("\ufeff").strip('"')  # a byte-order mark hides the quotes from the csv module
    repeated = [cell.lower() for cell in (first, *cells[1:])]
    if repeated[0] not in map(str.lower, names):  # quick, for large files
        return None
    spellings = {name.lower(): name for name in names}
    if sorted(filter(None, repeated)) != sorted(name.lower() for name in names if name):
        return None
    is_in_order = all(cell == name.lower() for cell, name in zip(repeated, names, strict=False))
    return names if is_in_order else [spellings.get(cell, "") for cell in repeated]


def _summary_label(cells: list[str], names: list[str], is_last: bool) -> str | None:
    """Return a label such as `Total`, if only figures stand beside it and the row is the last or has a gap."""
    label, *figures = filter(None, cells)
    if not (figures and _SUMMARY_LABEL.fullmatch(label) and all(map(_FIGURE.fullmatch, figures))):
        return None
    has_gap = any(name and not cell for name, cell in itertools.zip_longest(names, cells))
    return label if is_last or has_gap else None
