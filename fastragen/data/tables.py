"""A task's data set, from a local file or the Hugging Face Hub."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from fastragen.data.cells import fold
from fastragen.data.csv_files import find_top
from fastragen.data.files import DELIMITERS, FORMATS, format_of, read_rows
from fastragen.data.rows import Row
from fastragen.errors import UserError, first_line, missing_extra

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

_BAD_ONE_IN = 100
_MOST_LISTED = 40
_DEFAULT_SUBSETS = {"openai/gsm8k": "main", "hotpotqa/hotpot_qa": "distractor"}  # these name no default


@dataclass(frozen=True)
class Table:
    source: str
    rows: list[Row]
    skips_bad_rows: bool = False
    section: str = "env"  # of the config, which names it

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row.cells))

    @property
    def is_sheet(self) -> bool:
        """Whether this is a CSV or TSV file, which may hold more than rows, and has only text in its cells."""
        path = Path(self.source).expanduser()
        return format_of(path) in DELIMITERS and path.is_file()

    def find(self, *names: str) -> str | None:
        """Return the first of these columns that the table has, in any letter case. `a.b` is a nested one."""
        for name in names:
            if alike := [column for column in self.columns if fold(column) == fold(name)]:
                return name if name in alike else alike[0]
            if "." in name and any(name in row.cells for row in self.rows):
                return name
        return None

    def column(self, option: str, chosen: str | None, *usual: str) -> str:
        """Return the column that the user chose with `option`, or else a usual one."""
        wanted = usual if chosen is None else (chosen,)
        if (found := self.find(*wanted)) is None:
            raise UserError(
                f"{self.source} has no column {' or '.join(map(repr, wanted))}. Set {self.section}.{option} to one "
                f"of: {self.listing()}.{self._advice()}"
            )
        return found

    def _advice(self) -> str:
        """Name the likely cause of a missing column, if the file's layout shows one."""
        if self.is_sheet:
            path = Path(self.source).expanduser()
            top = find_top(path, DELIMITERS[format_of(path)])
            return (
                f" Line {top.header.line} is taken as the header. A CSV file needs a line of column names above its "
                f"rows. Remove any title above the names, and quote any text that holds {top.delimiter!r}."
            )
        lists = [column for column, cell in self.rows[0].cells.items() if isinstance(cell, list)]
        if len(self.rows) == 1 and lists:
            return f" The file is one object. If its rows are the list under {lists[0]!r}, save that list alone."
        return ""

    def listing(self) -> str:
        """List the columns for a message, with those nested in the first row."""
        objects = {column: cell for column, cell in self.rows[0].cells.items() if isinstance(cell, dict)}
        names = [*self.columns, *(f"{column}.{key}" for column, cell in objects.items() for key in cell)]
        more = ", …" if len(names) > _MOST_LISTED else ""
        return ", ".join(names[:_MOST_LISTED]) + more

    def each(self, read: Callable[[Row], Value]) -> list[Value]:
        """Apply `read` to every row. A few bad rows may be skipped, but more than that mean a wrong format."""
        values = []
        errors = []
        for row in self.rows:
            try:
                row.check()
                values.append(read(row))
            except UserError as error:
                errors.append(str(error))
                if len(errors) * _BAD_ONE_IN > len(self.rows):
                    raise UserError(errors[0]) from None
        if errors and not self.skips_bad_rows:
            key = f"{self.section}.skip_bad_rows"
            raise UserError(f"{errors[0]}\nMend it, or set {key}=true to leave out {len(errors)} such rows.")
        if errors:
            logger.warning("Bad rows are left out (%d). The first is %s", len(errors), errors[0])
        return values


def read_table(
    source: str,
    subset: str | None = None,
    split: str = "train",
    skip_bad_rows: bool | None = None,
    section: str = "env",
) -> Table:
    """Read a file, a Hub data set, or a folder laid out like one. `subset` and `split` apply to the last two.

    By default, bad rows are skipped only in a Hub data set, which its users cannot mend. `section` is where the
    config has these options.
    """
    path = Path(source).expanduser()
    if path.is_file():
        rows = list(read_rows(path))
    elif path.is_dir():
        rows = _read_data_set(str(path), subset, split, section)
    elif format_of(path) not in FORMATS and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        rows = _read_data_set(source, subset, split, section)
    else:
        raise UserError(f"There is no data file {path.absolute()}. Give a file, or a Hub name such as openai/gsm8k.")
    if not rows:
        raise UserError(f"{source} holds no rows.")
    return Table(source, rows, not path.exists() if skip_bad_rows is None else skip_bad_rows, section)


def _read_data_set(name: str, subset: str | None, split: str, section: str) -> list[Row]:
    try:
        from datasets import load_dataset
    except ImportError:
        raise missing_extra(f"{name} is not a local file, and loading it as a data set", "data") from None
    try:
        records = load_dataset(name, subset or _DEFAULT_SUBSETS.get(name), split=split).to_list()
    except Exception as error:  # the library has no common base class for these
        raise UserError(
            f"Loading {name} as a data set failed with {first_line(error)}\n"
            f"Check {section}.data, {section}.subset and {section}.split, or download the data and give its path."
        ) from error
    return [Row(name, f"row {number}", cells) for number, cells in enumerate(records, 1)]
