"""Writes that a crash cannot leave half done, and checksums."""

import os
import zlib
from pathlib import Path


def write_atomically(path: Path, contents: str | bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Put a file's contents, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def crc32(path: Path) -> int | str:
    """Return a file's checksum, or else why it cannot be read. This does not raise, as other ranks are waiting."""
    checksum = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                checksum = zlib.crc32(block, checksum)
    except OSError as error:
        return error.strerror or str(error)
    return checksum
