"""Find the header of a CSV or TSV file, and with it the delimiter.

`csv.Sniffer` fails on a single column, is misled by the commas in prose, and cannot tell a title from a header.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from fastragen.data.cells import fold
from fastragen.data.text import read_lines
from fastragen.errors import UserError

# The columns that the built-in tasks and `diagnose` look for.
_USUAL_NAMES = (
    *("question", "query", "problem", "prompt", "nums", "numbers", "input", "messages"),
    *("answer", "answers", "solution", "target", "tests", "output", "response", "completion", "reward", "score"),
    *("text", "contents", "content", "passage"),
)
_LINES_SEARCHED = 100


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    has_title: bool  # there is text above it


def find_header(path: Path, default_delimiter: str, chosen: Collection[str]) -> Header:
    """Return the first record that has a known column name, split by the delimiter that gives the most of them.

    `chosen` are the names that the user gave. If no name is known, the first record is the header.
    """
    filled = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    top = list(itertools.islice(filled, _LINES_SEARCHED))
    delimiters = default_delimiter + ",;\t|"
    if top and (declared := re.fullmatch(r"sep=(.)\n", top[0][1])):  # Excel's way to name it
        delimiters = declared[1]
        top = top[1:]
    candidates = [header for delimiter in delimiters for header in _candidates(top, delimiter)]
    if not candidates:
        raise UserError(f"{path} holds no rows.")
    names = {*_USUAL_NAMES, *(fold(part) for name in chosen for part in (name, name.partition(".")[0]))}

    def known(header: Header) -> set[str]:
        return names.intersection(map(fold, header.names))

    candidates.sort(key=lambda header: (not known(header), header.line, -len(known(header)), -len(header.names)))
    # A title such as `Prompt,v2` has a known name too, but the header below it has that one and more.
    header = next((other for other in candidates if known(other) > known(candidates[0])), candidates[0])
    if repeated := [name for name in header.names if name and header.names.count(name) > 1]:
        raise UserError(f"{path}, line {header.line}, has two columns named {repeated[0]!r}. Rename one.")
    if not known(header):
        _check_is_no_title(path, header, [other for other in candidates if other.delimiter == header.delimiter])
    return header


def _check_is_no_title(path: Path, header: Header, records: list[Header]) -> None:
    """A title leaves columns without a name. So does pandas, but only the first, for its index."""
    for place, name in enumerate(header.names[1:], 1):
        if not name and any(any(record.names[place : place + 1]) for record in records):
            raise UserError(
                f"{path}, line {header.line}, is taken as the header, but has no name for column {place + 1}. Name "
                "every column, and remove any text above the names."
            )


def _candidates(top: list[tuple[int, str]], delimiter: str) -> Iterator[Header]:
    reader = csv.reader((line for _, line in top), delimiter=delimiter, skipinitialspace=True)
    start = 0
    has_title = False
    for record in reader:
        names = [cell.strip() for cell in record]
        if any(names):
            yield Header(top[start][0], names, delimiter, has_title)
            has_title = True
        start = reader.line_num
