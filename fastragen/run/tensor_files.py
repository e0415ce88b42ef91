"""One rank's part of a checkpoint's tensors, as files in `torch.distributed.checkpoint`'s format.

That library's `save` is not used, as it keeps a rank's whole part in host memory, and waits on a CUDA stream. From
another thread such a wait would break a graph's capture. Here only the training thread touches the device.
"""

import mmap
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult

from fastragen.distributed.launch import cores_for_each
from fastragen.distributed.world import World
from fastragen.run.files import crc32

FILE_BYTES = 512 << 20  # a file ends with the tensor that takes it to this size
_MOST_WRITERS = 4
_MOST_ALLOCATORS = 8
_MAPPED_BYTES = 1 << 20  # a copy of this size or more gets pages of its own


class Abandoned(BaseException):
    """The program is exiting at once, so the checkpoint stays partial."""


class Written(NamedTuple):
    """One file."""

    name: str
    checksum: int | str
    places: list[WriteResult]  # of its tensors


class TensorFiles:
    def __init__(self, tensors: dict[str, Any], world: World) -> None:
        """Decide which rank writes what; each replicated tensor goes to one. All ranks must call this."""
        self._live = dcp.DefaultSavePlanner()
        self._live.set_up_planner(tensors, is_coordinator=world.is_main)
        by_rank, self._index = self._live.create_global_plan(world.gather(self._live.create_local_plan()))
        files = [(rank, file) for rank, plan in enumerate(by_rank) for file in _divide(plan)]
        named = _writer(Path()).prepare_global_plan([file for _, file in files])
        self._files = [file for (rank, _), file in zip(files, named, strict=True) if rank == world.rank]
        self._cores = cores_for_each(world.local_size)
        self._snapshot: deque[list[Tensor]] = deque()
        self.size = sum(_bytes(item) for file in self._files for item in file.items)
        self.abandoned = threading.Event()

    def take_snapshot(self) -> None:
        """Copy this rank's part to host memory, so that the next `write` needs neither the tensors nor the device."""
        live = [self._tensors_of(file) for file in self._files]
        # Getting fresh pages takes longer than filling them, so other threads get them ahead of the copy.
        with ThreadPoolExecutor(min(self._cores, _MOST_ALLOCATORS)) as pool:
            memories = pool.map(_fresh_pages, [tensor.nbytes for tensors in live for tensor in tensors])
            self._snapshot = deque([_copy(tensor, next(memories)) for tensor in tensors] for tensors in live)

    def drop_snapshot(self) -> None:
        self._snapshot.clear()

    def write(self, folder: Path) -> list[Written]:
        """Write the snapshot, and free it as that goes. Without one, write the live tensors, a few files at a time."""
        writers = min(max(1, self._cores // 2), _MOST_WRITERS)
        started: list[Future[Written]] = []
        with ThreadPoolExecutor(writers, "checkpoint-file") as pool:
            for file in self._files:
                if len(started) >= writers:
                    started[-writers].result()
                self.stop_if_abandoned()
                started.append(pool.submit(_write_file, folder, file, self._next_on_host(file)))
        return [file.result() for file in started]

    def write_index(self, folder: Path, written: list[Written]) -> None:
        """Write `.metadata`, given every rank's files."""
        _writer(folder).finish(self._index, [file.places for file in written])

    def stop_if_abandoned(self) -> None:
        if self.abandoned.is_set():
            raise Abandoned

    def _next_on_host(self, file: dcp.SavePlan) -> list[Tensor]:
        return self._snapshot.popleft() if self._snapshot else [tensor.cpu() for tensor in self._tensors_of(file)]

    def _tensors_of(self, file: dcp.SavePlan) -> list[Tensor]:
        return [self._live.lookup_object(item.index) for item in file.items]


class _FromHost(dcp.DefaultSavePlanner):
    """Hands the library's writer the host's copies of one file's tensors."""

    def __init__(self, file: dcp.SavePlan, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = {item.index: tensor for item, tensor in zip(file.items, tensors, strict=True)}

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._tensors[write_item.index]


def _write_file(folder: Path, file: dcp.SavePlan, tensors: list[Tensor]) -> Written:
    try:
        places = _writer(folder).write_data(file, _FromHost(file, tensors)).wait()
    except RuntimeError as error:  # torch.save wraps a failed write
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    name = places[0].storage_data.relative_path
    return Written(name, crc32(folder / name), places)


def _writer(folder: Path) -> dcp.FileSystemWriter:
    return dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # copying ahead is what waits on a stream


def _divide(plan: dcp.SavePlan) -> Iterator[dcp.SavePlan]:
    """Yield a plan for each of a rank's files."""
    items, size = [], 0
    for item in plan.items:
        items.append(item)
        size += _bytes(item)
        if size >= FILE_BYTES or item is plan.items[-1]:
            yield replace(plan, items=items)
            items, size = [], 0


def _bytes(item: dcp.WriteItem) -> int:
    assert item.tensor_data is not None, f"{item.index.fqn} is no tensor"
    return item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize


def _fresh_pages(size: int) -> mmap.mmap | None:
    """Return memory that is ready to be written to, and goes back to the system when it is freed; None if small."""
    if size < _MAPPED_BYTES:
        return None
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0
    return memory


def _copy(tensor: Tensor, memory: mmap.mmap | None) -> Tensor:
    if memory is None:
        return tensor.to("cpu", copy=True)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
