"""The ranks of one job. Every rank runs the same program; a lone process is a world of one."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastragen.errors import RunError, UserError, first_line

Result = TypeVar("Result")

_connections = itertools.count()


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    messages: Any = None  # a gloo group, for Python objects; None until connected
    other_threads_messages: Any = field(default=None, kw_only=True)  # a second one, if there are several ranks
    # What has to end before the process groups do.
    before_disconnect: list[Callable[[], None]] = field(default_factory=list, kw_only=True)
    failed_together: bool = field(default=False, kw_only=True)  # if so, the ranks are still in step, and can save
    is_borrowed: bool = field(default=False, kw_only=True)  # the program had a process group, and keeps it

    @classmethod
    def from_environment(cls) -> "World":
        """The ranks that torchrun's variables describe, or else a world of one."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return cls(*(int(os.environ[name]) for name in names)) if all(name in os.environ for name in names) else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def connect(self, device: torch.device, timeout: timedelta) -> None:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # offloaded shards are on the CPU
        self.is_borrowed = dist.is_initialized()
        if not self.is_borrowed:
            # A store outlives its groups, so a later run in this process must not find an earlier one's keys.
            store = dist.PrefixStore(f"fastragen/{next(_connections)}", self._store(timeout))
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        elif dist.get_world_size() != self.size:
            raise UserError(
                f"This program has a process group of {dist.get_world_size()} ranks, but torchrun's variables describe "
                f"{self.size}. Start it with torchrun."
            )
        self.messages = dist.new_group(backend="gloo", timeout=timeout)
        if self.size > 1:
            self.other_threads_messages = dist.new_group(backend="gloo", timeout=timeout)

    def for_another_thread(self) -> "World":
        """Return the same ranks for one more thread, whose messages never meet this one's. It must not call `sum`."""
        return replace(self, messages=self.other_threads_messages, other_threads_messages=None, before_disconnect=[])

    def _store(self, timeout: timedelta) -> dist.Store:
        store = dist.HashStore() if self.size == 1 else _store_of_the_job()
        store.set_timeout(timeout)
        return store

    def disconnect(self) -> None:
        while self.before_disconnect:
            self.before_disconnect.pop()()
        if self.messages is not None and dist.is_initialized():
            if self.other_threads_messages is not None:
                dist.destroy_process_group(self.other_threads_messages)
            dist.destroy_process_group(self.messages if self.is_borrowed else None)
        self.messages = self.other_threads_messages = None

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's value, on every rank. All ranks must call this."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.messages)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def together(self, work: Callable[[], Result]) -> Result:
        """Every rank does its own work, which must not wait for another's. If it fails on one, it fails on all."""
        try:
            result = work()
        except Exception as error:
            self.gather(first_line(error))
            self.failed_together = True
            raise
        for rank, cause in enumerate(self.gather(None)):
            if cause is not None:
                self.failed_together = True
                raise RunError(f"Rank {rank} failed with {cause}")
        return result

    @contextmanager
    def meeting(self, survives_errors: bool) -> Iterator["Meeting"]:
        """Inside, a rank can say that it is ready, and go on working until the others are. It leaves with them.

        If it `survives_errors`, a rank that fails arrives too, so that the ranks stay in step.
        """
        meeting = Meeting(self)
        try:
            yield meeting
        except Exception:
            if survives_errors:
                meeting.wait()
            raise
        meeting.wait()

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Rank 0 does the work, and every rank gets its result or its error."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except (UserError, RunError, OSError) as error:
                outcome = error
        if isinstance(outcome := self.gather(outcome)[0], Exception):
            raise outcome
        return outcome


class Meeting:
    def __init__(self, world: World) -> None:
        self.has_arrived = False
        self._world = world
        self._barrier: Any = None

    def arrive(self) -> bool:
        """Return, without waiting, whether all ranks have."""
        if not self.has_arrived and self._world.size > 1:
            self._barrier = dist.barrier(self._world.messages, async_op=True)
        self.has_arrived = True
        return self._barrier is None or self._barrier.is_completed()

    def wait(self) -> None:
        self.arrive()
        if self._barrier is not None:
            self._barrier.wait()


@cache
def _store_of_the_job() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return store
