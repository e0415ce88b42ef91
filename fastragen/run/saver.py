"""Save a run's checkpoints, one at a time, beside its next steps if a snapshot fits in host memory."""

import logging
import math
import re
import resource
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from fastragen.config.schema import CheckpointConfig
from fastragen.distributed.world import World
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.progress import Progress
from fastragen.run.tensor_files import TensorFiles

logger = logging.getLogger(__name__)


# Of the memory that the next steps are not known to need. The rest is for steps that take more than any so far.
_SNAPSHOT_SHARE = 0.5

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_INTERVAL = 0.1  # seconds between two looks at the free memory


class Saver:
    def __init__(
        self, run_folder: Path, tensors: dict[str, Any], config: CheckpointConfig, world: World, planned_memory: int
    ) -> None:
        """`planned_memory` is the most host memory that this rank is expected to hold, without a snapshot."""
        self.has_failed = False
        self._tensors = tensors
        self._config = config
        self._world = world
        self._planned_memory = planned_memory
        # Absolute, as a task may change the working directory for a while.
        self._checkpoints = Checkpoints(run_folder.absolute(), world.for_another_thread())
        self._writing: Future[None] | None = None
        self._has_explained = False
        self._least_free = LeastFree()

    def watching_memory(self) -> AbstractContextManager[None]:
        """Inside, the memory that the steps take is measured, with that of a task's own processes."""
        return self._least_free.watching()

    def save(self, progress: Progress, in_background: bool) -> None:
        """Save the tensors as they are now, after any earlier write has ended. All ranks must call this."""
        self.wait()
        self.has_failed = True  # unless the end is reached
        arguments = self._files, progress.step, progress.to_json(), progress.ranked_steps()
        if in_background and self._config.background and self._take_snapshot():
            thread = ThreadPoolExecutor(1, "checkpoint")
            self._writing = thread.submit(self._write, *arguments)
            thread.shutdown(wait=False)
        else:
            self._write(*arguments)
        self.has_failed = False

    def check(self) -> None:
        """Raise on every rank if the write in the background has failed. All ranks must call this."""
        if self._writing is not None and any(self._world.gather(self._writing.done())):
            self.wait()

    def wait(self) -> None:
        """Wait for any write in the background, and raise its error. The other ranks need not call this."""
        if self._writing is None:
            return
        error = self._writing.exception()
        self._writing = None
        if error is not None:
            self.has_failed = True
            raise error

    def abandon(self) -> None:
        """Have any write in the background stop after the files that it has begun, and do not wait for it."""
        if self._writing is not None:
            self._files.abandoned.set()
            self._writing = None

    @cached_property
    def _files(self) -> TensorFiles:
        return TensorFiles(self._tensors, self._world)

    def _write(self, files: TensorFiles, step: int, progress: str, ranked_steps: list[int]) -> None:
        try:
            self._checkpoints.save(step, files, progress)
        finally:
            files.drop_snapshot()
            self._least_free.lent = 0
        self._checkpoints.prune(self._config.keep, ranked_steps)

    def _take_snapshot(self) -> bool:
        """Take one on every rank or on none, and return which."""
        obstacle = self._first_of_any_rank(self._lack_of_memory())
        if obstacle is None:
            try:
                self._files.take_snapshot()
            except (OSError, MemoryError):
                obstacle = "the system refused the memory for a snapshot"
            obstacle = self._first_of_any_rank(obstacle)
        if obstacle is None:
            return True
        self._files.drop_snapshot()
        self._least_free.lent = 0
        if not self._has_explained:
            logger.warning("Training waits while a checkpoint is written, as %s.", obstacle)
            self._has_explained = True
        return False

    def _lack_of_memory(self) -> str | None:
        """Say why the snapshots of this host's ranks do not fit, or return None."""
        host = socket.gethostname()
        free = free_memory()
        ranks = self._world.gather((host, self._files.size, expected_growth(self._planned_memory)))
        if free is None:
            return "this system does not say how much memory is free"
        needed = sum(size for name, size, _ in ranks if name == host)
        left_at_peak = free - sum(growth for name, _, growth in ranks if name == host)
        spare = _SNAPSHOT_SHARE * max(0, min(left_at_peak, self._least_free.bytes))
        if needed > spare:
            return f"a snapshot takes {needed / 2**30:.1f} GiB of host memory, and {spare / 2**30:.1f} can be spared"
        self._least_free.lent = needed
        return None

    def _first_of_any_rank(self, obstacle: str | None) -> str | None:
        return next(filter(None, self._world.gather(obstacle)), None)


class LeastFree:
    """The least memory that has been free. Unlike this process's own peak, it counts what a task's processes took."""

    def __init__(self) -> None:
        self.bytes = math.inf
        self.lent = 0  # bytes that snapshots hold now, which count as free

    @contextmanager
    def watching(self) -> Iterator[None]:
        has_ended = threading.Event()

        def watch() -> None:
            while not has_ended.wait(_INTERVAL) and (free := free_memory()) is not None:
                self.bytes = min(self.bytes, free + self.lent)

        thread = threading.Thread(target=watch, name="free-memory", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()


def free_memory() -> int | None:
    """Return the bytes that are left under the tightest limit, or None on a system that does not say."""
    available = _figures(_PROC / "meminfo").get("MemAvailable")
    if available is None:
        return None
    rooms = [available << 10, *_room_in_cgroups()]
    status = _figures(_PROC / "self/status")
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - (status.get(used, 0) << 10))
    return max(0, min(rooms))


def expected_growth(planned: int) -> int:
    """Return the bytes from what this process holds now up to its peak so far, or to `planned` if that is more."""
    status = _figures(_PROC / "self/status")
    peak = status.get("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max(0, max(planned, peak << 10) - (status.get("VmRSS", 0) << 10))


def _room_in_cgroups() -> Iterator[int]:
    """Yield what is left under each limit of this process's control group and of the groups above it."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            root, limits, usage, prefix = _CGROUPS, ["memory.max", "memory.high"], "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limits, usage, prefix = (
                _CGROUPS / "memory",
                ["memory.limit_in_bytes"],
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        # A container may see its own group at the root, and nothing under the name that the host gave it.
        group = Path(name.lstrip("/"))
        for folder in (root / level for level in (group, *group.parents)):
            # Usage counts cached files, earlier checkpoints among them, which the kernel drops before it kills.
            stat = _figures(folder / "memory.stat")
            cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
            held = int(_text(folder / usage) or 0) - cached
            yield from (int(limit) - held for file in limits if (limit := _text(folder / file)).isdecimal())


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?[ \t]+(\d+)", _text(path), re.MULTILINE)}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
