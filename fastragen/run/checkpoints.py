"""Checkpoints: written beside their final name, checksummed, then renamed.

docs/reference/files.md describes the format.
"""

import itertools
import json
import logging
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fastragen.distributed.world import World
from fastragen.errors import RunError, UserError, first_line
from fastragen.run.files import crc32, flush, write_atomically
from fastragen.run.migrations import current_progress, has_text_only_names, text_only_name, with_text_only_names
from fastragen.run.reading import list_checkpoints, step_of
from fastragen.run.tensor_files import TensorFiles, Written

logger = logging.getLogger(__name__)

VERSION = 1
_INDEX = ".metadata"
_MANIFEST = "manifest.json"
_PROGRESS = "progress.json"
_OPTIMIZER_STEP = re.compile(r"optimizer\.(?P<name>.+)\.step")


class Checkpoints:
    def __init__(self, run_folder: Path, world: World) -> None:
        self.path = run_folder / "checkpoints"
        self.world = world

    def existing(self) -> list[Path]:
        """Return the complete checkpoints, oldest first."""
        return list_checkpoints(self.path.parent)

    def save(self, step: int, files: TensorFiles, progress: str) -> None:
        """Write a checkpoint. `progress` is JSON. All ranks must call this, and if it fails on one it fails on all."""
        final = self.path / f"step_{step:06d}"
        partial = final.with_suffix(".partial")
        world = self.world
        try:
            world.on_main(lambda: self._begin(partial, progress))
            written = self._write_tensors(partial, files)
            world.on_main(lambda: self._commit(partial, final, files, written))
        except OSError as error:
            free = world.on_main(lambda: shutil.disk_usage(self.path.parent).free >> 20)
            world.on_main(lambda: shutil.rmtree(partial, ignore_errors=True))
            earlier = world.on_main(self.existing)
            raise RunError(
                f"Could not save {final} ({_cause(error)}); the disk had {free} MiB free. "
                + (f"{earlier[-1].name} is intact: make room, then add --resume." if earlier else "Make room.")
            ) from error

    def prune(self, keep: int, *rankings: list[int]) -> None:
        """Keep the newest `keep` checkpoints, and of each ranking of steps the first that has one."""

        def remove() -> None:
            existing = self.existing()
            steps = set(map(step_of, existing))
            spared = {next((step for step in ranking if step in steps), None) for ranking in rankings}
            for path in existing[:-keep]:
                if step_of(path) not in spared:
                    # Renamed first, so that a half-removed one is never taken for a checkpoint.
                    shutil.rmtree(path.rename(path.with_suffix(".partial")))

        self.world.on_main(remove)

    def newest_sound(self) -> tuple[Path, dict[str, Any]] | None:
        """Return the newest checkpoint whose checksums hold, with its progress. Damaged newer ones are set aside."""
        world = self.world
        damaged = {}
        for path in reversed(world.on_main(self.existing)):
            if fault := self.fault(path):
                damaged[path] = fault
                continue
            for bad, fault in damaged.items():
                logger.warning("%s is damaged (%s), so %s is used. It is kept as *.damaged.", bad, fault, path.name)
            world.on_main(lambda: _set_aside(damaged))
            return path, _progress_of(path)
        if damaged:
            faults = "\n".join(f"  {path}: {fault}" for path, fault in damaged.items())
            raise UserError(f"Every checkpoint is damaged:\n{faults}\nRestore one, or start again in another folder.")
        return None

    def of_step(self, step: int) -> tuple[Path, dict[str, Any]]:
        """Return a step's checkpoint, with its progress."""
        existing = {step_of(path): path for path in self.world.on_main(self.existing)}
        if step not in existing:
            steps = ", ".join(map(str, sorted({0, *existing})))
            raise UserError(f"{self.path.parent} has no checkpoint of step {step}. It can go back to these: {steps}.")
        if fault := self.fault(existing[step]):
            raise UserError(f"{existing[step]} is damaged ({fault}). Go back to another step.")
        return existing[step], _progress_of(existing[step])

    def fault(self, path: Path) -> str | None:
        """Say how a checkpoint is damaged, or return None if it is sound. All ranks must call this."""
        try:
            manifest = json.loads(self.world.on_main((path / _MANIFEST).read_bytes))
            version = manifest["version"]
            expected = manifest.get("crc32")
        except (OSError, ValueError, KeyError, TypeError):
            return f"{_MANIFEST} is missing or unreadable"
        if version != VERSION:
            raise UserError(f"{path} has format version {version}, which needs a newer fastragen.")
        if not isinstance(expected, dict) or _PROGRESS not in expected:
            return f"{_MANIFEST} is incomplete"
        for name, actual in self._checksums(path, sorted(expected)).items():
            if actual != expected[name]:
                return f"{name}: {actual if isinstance(actual, str) else 'its contents have changed'}"
        return None

    def load(self, path: Path, tensors: dict[str, Any]) -> None:
        """Load a run's state into `tensors` in place, however many ranks wrote it."""
        reader = _Reader(path)
        if has_text_only_names(reader.stored, tensors["model"]):
            tensors = with_text_only_names(tensors)
        self._load(reader, tensors)
        # It may hold weights that this run does not train. Unless the optimizer has stepped them, nothing is lost.
        steps = {
            key: torch.zeros(())
            for key in reader.stored
            if (match := _OPTIMIZER_STEP.fullmatch(key)) and match["name"] not in tensors["model"]
        }
        if steps:
            self._load(reader, steps)
        if trained := [key for key, count in steps.items() if count]:
            raise UserError(
                f"{path} has trained a weight that this run would not ({min(trained)} is above 0). If the model has "
                f"not changed, start a new run with model.name={path}, which keeps that weight."
            )

    def read_weights(self, path: Path, parameters: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Return the policy's weights, to be read one at a time. Of its `parameters`, frozen ones need not be there."""
        reader = _Reader(path)
        trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
        is_text_only = has_text_only_names(reader.stored, trained)
        keys = {name: f"model.{text_only_name(name) if is_text_only else name}" for name in parameters}
        found = {name: key for name, key in keys.items() if key in reader.stored}
        misfits = [name for name in trained if name not in found]
        misfits += [name for name, key in found.items() if reader.stored[key].size != parameters[name].shape]
        if misfits:
            raise UserError(f"{path} does not fit the model (at {misfits[0]}). Has the model changed?")

        def read(name: str) -> Tensor:
            weight = torch.empty(parameters[name].shape)
            self._load(reader, {found[name]: weight})
            return weight

        return ((name, read(name)) for name in found)

    def _load(self, reader: "_Reader", tensors: dict[str, Any]) -> None:
        world = self.world
        try:
            with _quietly():
                dcp.load(tensors, storage_reader=reader, process_group=world.messages, no_dist=world.size == 1)
        except dcp.CheckpointException as error:
            problem = f"{reader.path} does not fit the model ({_cause(error)}). Has the model changed?"
            raise UserError(problem) from error

    def _begin(self, partial: Path, progress: str) -> None:
        for leftover in self.path.glob("*.partial"):
            shutil.rmtree(leftover)
        partial.mkdir(parents=True)
        write_atomically(partial / _PROGRESS, progress)

    def _write_tensors(self, partial: Path, files: TensorFiles) -> list[Written]:
        """Write this rank's files, and return those of all ranks."""
        own: list[Written] | OSError
        try:
            own = files.write(partial)
        except Exception as error:
            own = error if isinstance(error, OSError) else OSError(first_line(error))
        files.stop_if_abandoned()
        written = []
        for share in self.world.gather(own):
            if isinstance(share, OSError):
                raise share from None
            written += share
        files.stop_if_abandoned()
        return written

    def _commit(self, partial: Path, final: Path, files: TensorFiles, written: list[Written]) -> None:
        files.write_index(partial, written)
        checksums = {file.name: file.checksum for file in written}
        checksums |= {name: crc32(partial / name) for name in (_INDEX, _PROGRESS)}
        if unreadable := [f"{name}: {value}" for name, value in checksums.items() if isinstance(value, str)]:
            raise OSError(unreadable[0])
        write_atomically(partial / _MANIFEST, json.dumps({"version": VERSION, "crc32": checksums}))
        flush(partial)
        partial.rename(final)
        flush(self.path)

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, int | str]:
        mine = {name: crc32(folder / name) for name in names[self.world.rank :: self.world.size]}
        return {name: value for share in self.world.gather(mine) for name, value in share.items()}


class _Reader(dcp.FileSystemReader):
    """Reads a checkpoint's index once, however many loads follow."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._metadata = super().read_metadata()
        self.stored: dict[str, Any] = self._metadata.state_dict_metadata

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self._metadata


def _progress_of(path: Path) -> dict[str, Any]:
    return current_progress(json.loads((path / _PROGRESS).read_text(encoding="utf-8")))


def _set_aside(paths: Iterable[Path]) -> None:
    for path in paths:
        names = (path.with_suffix(".damaged" * count) for count in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while not isinstance(error, OSError) and error.__context__ is not None:
        error = error.__context__
    return first_line(error)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
