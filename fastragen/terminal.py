"""Keep text from driving the terminal, and a terminal that has gone from ending a run."""

import errno
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastragen.redaction import without_secrets

# Controls other than tab and newline, Unicode's line separators, overrides of the direction, and halves of a pair.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a task or a model cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Spell out control characters and newlines, so that no part of the text can pass for a line of its own."""
    return printable(text).replace("\n", r"\n")


def keep_notices_printable() -> None:
    """Make each record of fastragen's loggers one printable line without secrets, before any handler sees it.

    This wraps the factory of records, because a filter on the logger `fastragen` would miss those of its children.
    """
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if str(record.name).partition(".")[0] == "fastragen":
            record.msg, record.args = one_line(without_secrets(record.getMessage())), ()
            if record.exc_info:
                record.exc_text = printable(without_secrets(logging.Formatter().formatException(record.exc_info)))
        return record

    logging.setLogRecordFactory(make_printable_record)


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Inside, what is printed to a closed terminal or pipe is dropped. That includes what a task prints."""
    streams = {name: _Stream(getattr(sys, name)) for name in ("stdout", "stderr") if getattr(sys, name) is not None}
    vars(sys).update(streams)
    try:
        yield
    finally:
        for name, stream in streams.items():
            if getattr(sys, name) is stream:  # or else a task has put its own there
                setattr(sys, name, stream.original)
                stream.flush()


class _Stream:
    def __init__(self, stream: Any) -> None:
        self.original = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def write(self, text: str) -> int:
        with self._unless_closed():
            self.original.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_closed():
            self.original.flush()

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno != errno.EIO and not isinstance(error, ConnectionError):
                raise
            # Python flushes the stream again as it exits, and a failure there would replace the exit status.
            with suppress(OSError, AttributeError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.original.fileno())
