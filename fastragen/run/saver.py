"""Save a run's checkpoints, one at a time.

If a snapshot of the tensors fits in host memory, it is written in the background while training goes on. Otherwise
training waits, and the write holds only a few files of about 512 MiB in memory at once.
"""

import logging
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from fastragen.config.schema import CheckpointConfig
from fastragen.distributed.world import World
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.host_memory import LeastFree, expected_growth, free_memory
from fastragen.run.progress import Progress
from fastragen.run.tensor_files import TensorFiles

logger = logging.getLogger(__name__)


# The share of the spare memory that snapshots may take. The rest is for steps that need more than any so far.
_SNAPSHOT_SHARE = 0.5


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
        arguments = self._files, progress.step, progress.to_json(), progress.steps_to_keep()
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

    def _write(self, files: TensorFiles, step: int, progress: str, rankings: list[list[int]]) -> None:
        try:
            self._checkpoints.prune(self._config.keep, *rankings)  # the last one may since have proved healthy
            self._checkpoints.save(step, files, progress)
        finally:
            files.drop_snapshot()
            self._least_free.lent = 0
        self._checkpoints.prune(self._config.keep, *rankings)

    def _take_snapshot(self) -> bool:
        """Take a snapshot on every rank or on none, and return whether it was taken."""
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
