"""Read the rows of a CSV or TSV file: find its header by shape, and tell rows from what else people keep in a sheet.

`csv.Sniffer` fails on a single column, is misled by the commas in prose, and cannot tell a title from a header.
"""

import csv
import itertools
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastragen.data.rows import Row
from fastragen.data.text import LARGEST_FILE, read_lines
from fastragen.errors import UserError

logger = logging.getLogger(__name__)


_QUOTING_RULE = 'To keep a quote as text, enclose its cell in quotes and double it, as in "a 5"" nail".'
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

_DELIMITERS = "\t;,|"  # the first wins a tie, as in `item;price, EUR` above `tea;1,5`
_RECORDS_SEARCHED = 100
_MOST_WORDS_IN_A_NAME = 6

# Such a cell, in a file split with its quotes as text, shows that they were meant to enclose cells after all.
_QUOTED_CELL = re.compile(r'".*"|"[^"]*')
_QUOTED_TSV_CELL = re.compile(r'".*"".*"')


class Record(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    lines: list[str]  # as they are in the file


class Top(NamedTuple):
    """The header and the first rows of a table, as one delimiter splits them."""

    delimiter: str
    header: Record
    rows: list[Record]
    has_title: bool


def csv_rows(path: Path, default_delimiter: str) -> Iterator[Row]:
    """Yield a file's rows. A row of units or of totals comes with a `fault`, so that it counts as a bad row."""
    top = find_top(path, default_delimiter)
    if top.has_title:
        logger.warning("%s has its column names on line %d. The text above them is left out.", path, top.header.line)
    header, records = _header_and_records(path, top)
    names = header.cells
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, line {header.line}, has two columns named {repeated[0]!r}. Rename one.")
    sums = _Sums()
    always_filled = set(range(len(names)))
    for record, following in itertools.pairwise(itertools.chain(records, [None])):
        assert record is not None
        if reordered := _repeated_header(record.cells, names):
            names = reordered
            continue
        is_first = sums.rows == 0
        if (column := _unnamed_column(record.cells, names, is_first)) is not None:
            raise UserError(
                f"{path}, line {record.line}, has {len(record.cells)} cells under the {sum(map(bool, names))} of the "
                f"header on line {header.line}, which has no name for column {column}. Name every column, and quote "
                f"any text that holds {top.delimiter!r}. Remove any title above the names."
            )
        filled = {column for column, cell in enumerate(record.cells) if cell}
        fault = None
        if is_first and _is_text_above_numbers(top):
            fault = "this row has only text above columns of numbers, as units or a second header do. Remove it."
        elif following is None and sums.are_in(record.cells):
            label = next(filter(None, record.cells))
            if always_filled - filled:
                fault = f"this row, {label!r:.60}, seems to sum up the others. Remove it."
            elif sums.rows > 2:  # 1, 2 and 3 are common answers
                logger.warning("%s, line %d, sums up the rows above it. Remove it if it is no row.", path, record.line)
        sums.add(record.cells)
        always_filled &= filled
        yield Row(str(path), f"line {record.line}", dict(zip(names, record.cells, strict=False)), fault)
    if not sums.rows:
        raise UserError(f"{path} holds no rows.")


def find_top(path: Path, default_delimiter: str) -> Top:
    """Return the table's start, split by the delimiter under which the most lines fit the header."""
    if declared := re.fullmatch(r"sep=(.)\n", next(read_lines(path), "")):  # Excel's way to name it
        return _top(path, declared[1], first_line=2)
    tops = {delimiter: _top(path, delimiter) for delimiter in _DELIMITERS}
    tables = [top for top in tops.values() if _has_columns(top, default_delimiter)]
    return max(tables, key=_fit, default=tops[default_delimiter])


def _read_records(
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
        raise UserError(f"{path}, line {first_line + done}, is not valid CSV: {error}. {_QUOTING_RULE}") from None


def _has_columns(top: Top, default_delimiter: str) -> bool:
    """Whether the delimiter divides the table, and is not just part of the text in a file of one column."""
    are_divided = [len(row.cells) > 1 for row in top.rows]
    if not top.has_title:
        return len(top.header.cells) > 1 and any(are_divided)
    # The name of a single column looks like a title, so this takes more evidence. In a TSV file, it takes tabs.
    return all(are_divided) and (default_delimiter != "\t" or top.delimiter == "\t")


def _top(path: Path, delimiter: str, first_line: int = 1) -> Top:
    records = list(itertools.islice(_read_records(path, delimiter, first_line), _RECORDS_SEARCHED))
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
    return not _NUMBER.fullmatch(cell) and not cell.endswith("?") and len(cell.split()) <= _MOST_WORDS_IN_A_NAME


def _fit(top: Top) -> int:
    """Score a delimiter: the lines that it splits like the header, less those it splits into more cells or only one."""
    width = len(top.header.cells)
    records = [top.header, *top.rows]
    fitting = sum(len(record.lines) for record in records if len(record.cells) == width)
    return fitting - sum(len(record.lines) for record in records if not 1 < len(record.cells) <= width)


def _header_and_records(path: Path, top: Top) -> tuple[Record, Iterator[Record]]:
    """Split the table as standard CSV. If it is not valid as that, take its quotes as text where that gives whole rows.

    Spreadsheets and pandas enclose cells in quotes, but many TSV files and typed ones do not.
    """
    table = path, top.delimiter, top.header.line
    quotes_are_text = False
    try:
        joined = _joined_by_stray_quotes(_read_records(*table, strict=True), top)
    except UserError:
        quoted = _QUOTED_TSV_CELL if top.delimiter == "\t" else _QUOTED_CELL
        for record in _read_records(*table, quotes_are_text=True):
            if len(record.cells) != len(top.header.cells) or any(map(quoted.fullmatch, record.cells)):
                raise
        quotes_are_text, joined = True, None
    if joined is not None:
        raise UserError(
            f"{path}, line {joined.line}, opens a quote that closes on line {joined.line + len(joined.lines) - 1}, "
            f"but each of these lines also looks like a row of its own. {_QUOTING_RULE} If they are one row, save the "
            "file as JSON Lines, or with every cell in quotes."
        )
    records = _read_records(*table, quotes_are_text=quotes_are_text)
    return next(records), (record for record in records if record.cells != ["```"])  # the end of a Markdown block


def _joined_by_stray_quotes(records: Iterator[Record], top: Top) -> Record | None:
    """Return a record whose lines would each be a whole row, were its two quotes only text."""
    width = len(top.header.cells)
    doubtful = []
    others_have_quotes = False
    for record in records:
        quotes = sum(line.count('"') for line in record.lines)
        if quotes == 2 and len(record.lines) > 1 and width > 1:
            rows = filter(None, csv.reader(record.lines, delimiter=top.delimiter, quoting=csv.QUOTE_NONE))
            # A delimiter with a space behind it is punctuation, and a tab that starts a line is an indent.
            if all(cells[0] and sum(not cell.startswith(" ") for cell in cells) == width for cells in rows):
                doubtful.append(record)
                continue
        others_have_quotes |= quotes > 0
    # In a file that quotes its cells, two such lines are common enough: `"It costs 1,000.` and `Is that much?",no`.
    return next((record for record in doubtful if len(record.lines) > 2 or not others_have_quotes), None)


def _repeated_header(cells: list[str], names: list[str]) -> list[str] | None:
    """Return the columns in their new order, if a record repeats the header, as where files were joined."""
    if cells[0].lower() not in map(str.lower, names):  # quick, for large files
        return None
    repeated = [cell.lower() for cell in cells]
    spellings = {name.lower(): name for name in names}
    if sorted(filter(None, repeated)) != sorted(name.lower() for name in names if name):
        return None
    is_in_order = all(cell == name.lower() for cell, name in zip(repeated, names, strict=False))
    return names if is_in_order else [spellings.get(cell, "") for cell in repeated]


def _unnamed_column(cells: list[str], names: list[str], is_first: bool) -> int | None:
    """Return the number of a column that is filled and should have a name.

    A sheet may have notes in a column without one. In the first row, though, they suggest that the header is a title.
    """
    if len(cells) <= len(names) and not is_first:
        return None
    pairs = enumerate(itertools.zip_longest(names[1:], cells[1:]), 2)
    return next((number for number, (name, cell) in pairs if cell and not name), None)


def _is_text_above_numbers(top: Top) -> bool:
    """Whether all that the first row holds is text, in columns where the rows below have only numbers."""
    columns = itertools.zip_longest(*(row.cells for row in top.rows), fillvalue="")
    filled = [list(map(_NUMBER.fullmatch, column)) for column in columns if column[0]]
    return len(top.rows) > 2 and all(first is None and all(below) for first, *below in filled)


class _Sums:
    """The sum of each column's numbers, over the rows so far."""

    def __init__(self) -> None:
        self.rows = 0
        self._sums: dict[int, float] = defaultdict(float)

    def add(self, cells: list[str]) -> None:
        self.rows += 1
        for column, cell in enumerate(cells):
            if _NUMBER.fullmatch(cell):
                self._sums[column] += float(cell)

    def are_in(self, cells: list[str]) -> bool:
        """Whether a row holds these sums, and nothing else but a label in front of them."""
        _, *figures = [(self._sums[column], cell) for column, cell in enumerate(cells) if cell]
        are_sums = all(_NUMBER.fullmatch(cell) and math.isclose(float(cell), total) for total, cell in figures)
        # Among zeros and ones, such as rewards, a row often equals the sum by chance.
        return self.rows > 1 and are_sums and any(abs(total) > 1 for total, _ in figures)
