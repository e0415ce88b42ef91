"""What the tasks that read a data set share: its options, one copy of it, and its split."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Generic, Protocol, TypeVar

from pydantic import Field

from fastragen.config.schema import Name, Number
from fastragen.data.messages import Observation, as_messages, is_chat, pictures_of
from fastragen.data.rows import Row
from fastragen.data.tables import Table, read_table
from fastragen.envs.task.splits import Split, divide, is_validation

Share = Annotated[Number, Field(gt=0, lt=1)]
Value = TypeVar("Value")


class _Problem(Protocol):
    @property
    def question(self) -> str: ...

    @property
    def family(self) -> str:
        """Problems that share this stay on one side of the split."""


Problem = TypeVar("Problem", bound=_Problem)

_shared: dict[str, Any] = {}
_loading = threading.RLock()


@dataclass
class DataTask(Generic[Problem]):
    """A task whose problems are a data set's rows. A subclass says how to `read` them."""

    data: Name
    val_data: Name | None = None
    val_share: Share = 0.1
    subset: Name | None = None
    split: Name = "train"
    val_split: Name = "test"
    skip_bad_rows: bool | None = None

    def __post_init__(self) -> None:
        self.data_split, self.data_digest = shared(repr(self), self._load)
        self.train, self.val = self.data_split.train, self.data_split.val

    @property
    def task_counts(self) -> dict[str, int]:
        return {"train": len(self.train), "val": len(self.val)}

    @property
    def row(self) -> dict[str, Any]:
        """The episode's row, for reward functions. Only some tasks keep their rows."""
        return getattr(getattr(self, "problem", None), "row", {})

    @property
    def columns(self) -> list[str]:
        """The columns of all the rows that the task keeps."""

        def find() -> list[str]:
            rows = (getattr(problem, "row", {}) for problem in (*self.train, *self.val))
            return list(dict.fromkeys(column for row in rows for column in row))

        return shared(f"columns of {self}", find)

    @property
    def gives_messages(self) -> bool:
        return isinstance(getattr(self.train[0], "prompt", ""), list)

    @property
    def gives_images(self) -> bool:
        def find() -> bool:
            return any(pictures_of(getattr(problem, "prompt", "")) for problem in (*self.train, *self.val))

        return shared(f"images of {self}", find)

    def read(self, table: Table) -> list[Problem]:
        raise NotImplementedError

    def draw(self, seed: int, options: dict[str, Any] | None) -> Problem:
        problems = self.val if is_validation(options) else self.train
        return problems[seed % len(problems)]  # so consecutive seeds visit each once before any comes again

    def _load(self) -> tuple[Split[Problem], str]:
        """Return the problems, split, and a digest of the rows that they came from."""
        problems, digest = self._read_source(self.data, self.split)
        columns: dict[str, Any] = {name: getattr(self, name, None) for name in ("family_column", "question_column")}
        if self.val_data is None:
            return replace(divide(self.data, problems, self.val_share), **columns), digest
        val, val_digest = self._read_source(self.val_data, self.val_split)
        split = replace(divide(self.data, problems, val), **columns)
        if taken := len(problems) - len(split.train):
            logging.getLogger(__name__).warning(
                "%d rows of %s are also validation questions, and are not trained on.", taken, self.data
            )
        return split, digest_of([digest, val_digest])

    def _read_source(self, source: str, split: str) -> tuple[list[Problem], str]:
        table = read_table(source, self.subset, split, self.skip_bad_rows)
        # Of the rows, not of the file or the problems, so that neither saving it again nor a new release changes it.
        digest = digest_of(sorted(row.cells.items()) for row in table.rows)
        return self.read(table), digest


def prompt_reader(table: Table, column: str, is_chosen: bool) -> Callable[[Row], Observation]:
    """Return a function that reads a row's prompt. If some rows hold messages, so do all that it returns."""
    other = table.find("prompt")
    if not is_chosen and other not in (None, column) and is_chat(table.rows[0].cells.get(str(other))):
        logging.getLogger(__name__).warning(
            "The questions are taken from %r. For the messages in %r, set env.question_column=%s.", column, other, other
        )

    def read_messages(row: Row) -> Observation:
        messages = as_messages(row.prompt(column))
        if not messages[-1]["content"].strip():
            raise row.error(f"the last message in {column!r} is empty.")
        return messages

    has_messages = any(is_chat(row.cells.get(column)) for row in table.rows)
    return read_messages if has_messages else lambda row: row.prompt(column)


def whole_text(prompt: Observation) -> str:
    """Return a prompt's texts, and the names of its images. This is a problem's `question`."""
    texts = [message["content"] for message in as_messages(prompt)]
    return "\n".join([*texts, *(picture.identity for picture in pictures_of(prompt))])


def shared(key: str, build: Callable[[], Value]) -> Value:
    """Return what is built once in a process, however many episodes and threads ask for it."""
    with _loading:
        if key not in _shared:
            _shared[key] = build()
        return _shared[key]


def forget_shared() -> None:
    """Have everything built anew, as a file may have changed since an earlier run in this process."""
    with _loading:
        _shared.clear()


@contextmanager
def sharing_for_one_run() -> Iterator[None]:
    """Afterwards, drop what was built, which may hold servers, and restore what an enclosing run had built."""
    earlier = dict(_shared)
    try:
        yield
    finally:
        with _loading:
            _shared.clear()
            _shared.update(earlier)


def digest_of(records: Iterable[object]) -> str:
    """Return a hash of the records, in their order."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(repr(record).encode(errors="replace"))
    return digest.hexdigest()
