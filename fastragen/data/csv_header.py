"""Find the header of a CSV or TSV file, and with it the delimiter, by the shape of the first records.

`csv.Sniffer` fails on a single column, is misled by the commas in prose, and cannot tell a title from a header.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastragen.data.text import LARGEST_FILE, read_lines
from fastragen.errors import UserError

QUOTING_RULE = 'To keep a quote as text, enclose its cell in quotes and double it, as in "a 5"" nail".'
NUMBER = re.compile(r"-?\d+(\.\d+)?")

_DELIMITERS = "\t;,|"  # the first wins a tie, as in `item;price, EUR` above `tea;1,5`
_RECORDS_SEARCHED = 100
_MOST_WORDS_IN_A_NAME = 6


class Record(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    lines: list[str]  # as they are in the file


class Top(NamedTuple):
    """The start of a table, as one delimiter splits it."""

    delimiter: str
    header: Record
    rows: list[Record]
    has_title: bool


def read_records(
    path: Path, delimiter: str, first_line: int = 1, *, quotes_are_text: bool = False, strict: bool = False
) -> Iterator[Record]:
    """Yield the records that are not blank, from `first_line` on."""
    csv.field_size_limit(LARGEST_FILE - 1)
    # Files that were joined may each begin with a byte-order mark.
    unmarked = (line.removeprefix("\ufeff") for line in itertools.islice(read_lines(path), first_line - 1, None))
    lines, copies = itertools.tee(unmarked)
    quotechar = None if quotes_are_text else '"'
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quotechar, skipinitialspace=True, strict=strict)
    done = 0
    try:
        for cells in reader:
            own_lines = list(itertools.islice(copies, reader.line_num - done))
            if any(stripped := [cell.strip() for cell in cells]):
                yield Record(first_line + done, stripped, own_lines)
            done = reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {first_line + done}, is not valid CSV: {error}. {QUOTING_RULE}") from None


def find_top(path: Path, default_delimiter: str) -> Top:
    """Return the table's start, split by the delimiter under which the most lines fit the header."""
    if declared := re.fullmatch(r"sep=(.)\n", next(read_lines(path), "")):  # Excel's way to name it
        return _top(path, declared[1], first_line=2)
    tops = {delimiter: _top(path, delimiter) for delimiter in _DELIMITERS}
    tables = [top for top in tops.values() if _has_columns(top, default_delimiter)]
    return max(tables, key=_fit, default=tops[default_delimiter])


def _has_columns(top: Top, default_delimiter: str) -> bool:
    """Whether the delimiter divides the table, and is not just part of the text in a file of one column."""
    are_divided = [len(row.cells) > 1 for row in top.rows]
    if not top.has_title:
        return len(top.header.cells) > 1 and any(are_divided)
    # The name of a single column looks like a title, so this takes more evidence. In a TSV file, it takes tabs.
    return all(are_divided) and (default_delimiter != "\t" or top.delimiter == "\t")


def _top(path: Path, delimiter: str, first_line: int = 1) -> Top:
    records = list(itertools.islice(read_records(path, delimiter, first_line), _RECORDS_SEARCHED))
    if not records:
        raise UserError(f"{path} holds no rows.")
    place = _place_of_header(records)
    return Top(delimiter, records[place], records[place + 1 :], has_title=place > 0)


def _place_of_header(records: list[Record]) -> int:
    """Return the place of the first record that fills as many cells as the table does. A title fills fewer."""
    widths = [_width(record.cells) for record in records]
    counts = Counter(widths)
    table_width = max(counts, key=lambda width: (width * counts[width], width))  # that which holds the most cells
    place = next(place for place, width in enumerate(widths) if width >= table_width)
    place += _is_set_off_as_title(records[place : place + 3])
    # A header also has fewer cells than rows whose commas are not quoted, and those must not take its place.
    return place if place + 1 < len(records) and all(map(_may_be_name, records[place].cells)) else 0


def _width(cells: list[str]) -> int:
    """Count the filled cells. The first always counts, as pandas leaves its index without a name."""
    is_comment = cells[0].startswith("# ")
    return 0 if is_comment else 1 + sum(map(bool, cells[1:]))


def _is_set_off_as_title(records: list[Record]) -> bool:
    """Whether the first record is a phrase, with a blank row between it and a table that starts with single words.

    This finds a title that is as wide as its table, as any is above one column.
    """
    gaps = [below.line > above.line + len(above.lines) for above, below in itertools.pairwise(records)]
    are_words = [all(len(cell.split()) <= 1 for cell in record.cells) for record in records[:2]]
    return gaps == [True, False] and are_words == [False, True]


def _may_be_name(cell: str) -> bool:
    return not NUMBER.fullmatch(cell) and not cell.endswith("?") and len(cell.split()) <= _MOST_WORDS_IN_A_NAME


def _fit(top: Top) -> int:
    """Count the lines of the records that have as many cells as the header, less those with more, or only one."""
    width = len(top.header.cells)
    records = [top.header, *top.rows]
    fitting = sum(len(record.lines) for record in records if len(record.cells) == width)
    return fitting - sum(len(record.lines) for record in records if not 1 < len(record.cells) <= width)
