"""Stream the rows of a JSON or JSON Lines file."""

import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from fastragen.data.rows import Row
from fastragen.data.text import read_lines, read_log_lines
from fastragen.errors import UserError

logger = logging.getLogger(__name__)

_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")  # files that were joined may each begin with a byte-order mark


def json_rows(path: Path, is_log: bool) -> Iterator[Row]:
    """Read rows that follow one another, or that make up one list. Either layout may be named .json or .jsonl.

    `json.load` would take only the list, would hold all of it, and could not say on which line a bad row is.
    Nor can ijson, which also refuses the NaN that Python writes into logs.
    """
    lines = read_log_lines(path) if is_log else read_lines(path)
    decoder = json.JSONDecoder()
    text = ""  # the lines that have been read last
    position = 0  # how far they have been parsed
    line = 1  # the number of the line at `position`
    count = last_row_line = 0
    in_list = False
    while True:
        start = _BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        if text.startswith("]" if in_list else "[", start) and (in_list or count == 0):
            in_list = not in_list
            position = start + 1
            continue
        try:
            cells, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            rest = text[start:]
            # A row that spans lines is tried again with twice as many, which keeps the work linear.
            if error.pos == len(text) and (more := "".join(itertools.islice(lines, rest.count("\n") + 1))):
                text = rest + more
                position = 0
                continue
            if not rest and in_list:
                raise UserError(f"{path} is not valid JSON: its list must end where the file does.") from None
            if not rest:
                return
            error_line = line + rest.rstrip().count("\n", 0, error.pos - start)
            problem = f"{path}, line {error_line}, is not valid JSON: {error.msg}."
            if error_line > line:
                problem += f" The row starts on line {line}."
            is_last_line = "\n" not in rest.strip() and not any(map(str.strip, lines))
            # A line that was written to its end and has a fault within it is a bad row, which must not be lost.
            is_cut_off = is_last_line and (not rest.endswith("\n") or error.pos >= len(text.rstrip()))
            if not is_cut_off:
                raise UserError(problem) from None
            if in_list or not is_log:
                raise UserError(f"{problem} The file seems cut off. Copy it again, or mend its end.") from None
            logger.warning("%s As the last line it may be cut off, and is left out.", problem)
            return
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {line}, is nested too deeply or holds too long a number.") from error
        count += 1
        yield Row(str(path), f"line {line}, row {count}" if line == last_row_line else f"line {line}", cells)
        last_row_line = line
        line += text.count("\n", start, position)
