"""Read the rows of a CSV or TSV file, and tell them by their shape from what else people keep in a sheet."""

import csv
import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fastragen.data.csv_header import NUMBER, QUOTING_RULE, Record, Top, find_top, read_records
from fastragen.data.rows import Row
from fastragen.errors import UserError

logger = logging.getLogger(__name__)

# Such a cell, in a file split with its quotes as text, shows that they were meant to enclose cells after all.
_QUOTED_CELL = re.compile(r'".*"|"[^"]*')
_QUOTED_TSV_CELL = re.compile(r'".*"".*"')


def csv_rows(path: Path, default_delimiter: str) -> Iterator[Row]:
    top = find_top(path, default_delimiter)
    if top.has_title:
        logger.warning("%s has its column names on line %d. The text above them is left out.", path, top.header.line)
    header, records = _header_and_records(path, top)
    names = header.cells
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, line {header.line}, has two columns named {repeated[0]!r}. Rename one.")
    sums = _Sums()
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
        fault = None
        if is_first and _is_text_above_numbers(top):
            fault = "this row has only text above columns of numbers, as units or a second header do. Remove it."
        elif following is None and sums.are_in(record.cells):
            label = next(filter(None, record.cells))
            if any(name and not cell for name, cell in itertools.zip_longest(names, record.cells)):
                fault = f"this row, {label!r:.60}, seems to sum up the others. Remove it."
            elif sums.rows > 2:  # 1, 2 and 3 are common answers
                logger.warning("%s, line %d, sums up the rows above it. Remove it if it is no row.", path, record.line)
        sums.add(record.cells)
        yield Row(str(path), f"line {record.line}", dict(zip(names, record.cells, strict=False)), fault)
    if not sums.rows:
        raise UserError(f"{path} holds no rows.")


def _header_and_records(path: Path, top: Top) -> tuple[Record, Iterator[Record]]:
    """Split the table as standard CSV. If it is not valid as that, take its quotes as text where that gives whole rows.

    Spreadsheets and pandas enclose cells in quotes, but many TSV files and typed ones do not.
    """
    table = path, top.delimiter, top.header.line
    quotes_are_text = False
    try:
        joined = _joined_by_stray_quotes(read_records(*table, strict=True), top)
    except UserError:
        quoted = _QUOTED_TSV_CELL if top.delimiter == "\t" else _QUOTED_CELL
        for record in read_records(*table, quotes_are_text=True):
            if len(record.cells) != len(top.header.cells) or any(map(quoted.fullmatch, record.cells)):
                raise
        quotes_are_text, joined = True, None
    if joined is not None:
        raise UserError(
            f"{path}, line {joined.line}, opens a quote that closes on line {joined.line + len(joined.lines) - 1}, "
            f"but each of these lines also looks like a row of its own. {QUOTING_RULE} If they are one row, save the "
            "file as JSON Lines, or with every cell in quotes."
        )
    records = read_records(*table, quotes_are_text=quotes_are_text)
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
    filled = [list(map(NUMBER.fullmatch, column)) for column in columns if column[0]]
    return len(top.rows) > 2 and all(first is None and all(below) for first, *below in filled)


class _Sums:
    """The sum of each column's numbers, over the rows so far."""

    def __init__(self) -> None:
        self.rows = 0
        self._sums: dict[int, float] = defaultdict(float)

    def add(self, cells: list[str]) -> None:
        self.rows += 1
        for column, cell in enumerate(cells):
            if NUMBER.fullmatch(cell):
                self._sums[column] += float(cell)

    def are_in(self, cells: list[str]) -> bool:
        """Whether a row holds these sums, and nothing else but a label in front of them."""
        _, *figures = [(self._sums[column], cell) for column, cell in enumerate(cells) if cell]
        are_sums = all(NUMBER.fullmatch(cell) and math.isclose(float(cell), total) for total, cell in figures)
        # Among zeros and ones, such as rewards, a row often equals the sum by chance.
        return self.rows > 1 and are_sums and any(abs(total) > 1 for total, _ in figures)
