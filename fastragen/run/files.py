"""Writes that a crash cannot leave half done."""

import os
from pathlib import Path


def write_atomically(path: Path, contents: str | bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    flush(partial)
    partial.replace(path)


def flush(path: Path) -> None:
    """Put a file's contents, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
