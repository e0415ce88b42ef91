"""Streams, events, and copies between the host and the device.

Work runs at once, but each stream keeps a clock of what is sure to have finished before its next launch. So a missing
wait is found however the timing would fall. A copy to or from pinned memory lasts until the host has waited for it.
"""

import threading
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tests.support.simulated.activity import count_wait
from tests.support.simulated.places import HOST, bare, is_pinned, now, place_of, setting, storage_of


class _Clock(dict):
    """For each stream, how many of its launches have finished."""

    def catch_up(self, other):
        self.update({stream: count for stream, count in other.copy().items() if count > self.get(stream, 0)})

    def has_passed(self, launch):
        return self.get(launch.stream, 0) >= launch.number


class _Launch(NamedTuple):
    stream: "Stream"
    number: int


class _Copy(NamedTuple):
    """A copy that the host has not waited for."""

    launch: _Launch
    pinned: torch.Tensor
    values: torch.Tensor
    is_download: bool


_finished = _Clock()  # as far as the host knows
_launched = _Clock()
_copies = []
_lock = threading.RLock()


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock = _Clock()
        self.workspace = None  # cuBLAS's, as far as graphs use it

    def wait_stream(self, stream):
        self.clock.catch_up(stream.clock)

    def wait_event(self, event):
        self.clock.catch_up(event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _wait_for(self.clock, "synchronize")

    def query(self):
        return self.record_event().query()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.clock = _Clock()

    def record(self, stream=None):
        self.clock = _Clock((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _wait_for(self.clock, "synchronize")

    def query(self):
        """The work has always just finished."""
        _finish(self.clock)
        return True


_default_stream = Stream()


def default_stream(device=None):
    return _default_stream


def current_stream(device=None):
    return now.stream or _default_stream


def set_stream(stream):
    now.stream = stream


def on_stream(stream):
    return setting(stream=stream or now.stream)


def synchronize(device=None):
    _wait_for(_launched, "synchronize")


def wait(reason):
    """The host waits for the current stream."""
    _wait_for(current_stream().clock, reason)


@contextmanager
def idle_afterwards():
    """Finish all work after the block, so that none is left for the next."""
    try:
        yield
    except BaseException:
        _copies.clear()
        raise
    finally:
        _finish(_launched)


def launch(name, used, written):
    """Put work on the current stream. Raise if another stream may still be writing a storage that it uses."""
    stream = current_stream()
    for storage in used:
        write = getattr(storage, "last_write", None)
        if write and write.stream is not stream and not (stream.clock.has_passed(write) or _finished.has_passed(write)):
            raise RuntimeError(f"A race: {name} uses a tensor that another stream wrote, and has not waited for it")
    stream.clock[stream] = _launched[stream] = stream.clock.get(stream, 0) + 1
    this = _Launch(stream, stream.clock[stream])
    for storage in written:
        storage.last_write = this
    return this


def transfer(target, source, non_blocking):
    """Copy between the host and the device."""
    is_download = place_of(target) == HOST
    on_host, on_device = (target, source) if is_download else (source, target)
    storages = [storage_of(on_device)]
    this = launch("a copy", storages, [] if is_download else storages)
    if not non_blocking or (is_download and not is_pinned(on_host)):
        wait("download" if is_download else "blocking upload")
    with _lock:
        # The stream keeps its own copies in order.
        _end([copy for copy in _copies if copy.launch.stream is this.stream and _overlap(copy.pinned, on_host)])
        check_host_reads([] if is_download else [source])
        target.copy_(source)
        if non_blocking and is_pinned(on_host):  # CUDA stages pageable memory before the call returns
            _copies.append(_Copy(this, on_host.detach(), on_host.detach().clone(), is_download))
            if is_download:  # for a reader that cannot be seen, such as NumPy
                poison(target)


def poison(tensor):
    """Fill a tensor whose values must not be used yet."""
    tensor.data.fill_(torch.nan if tensor.is_floating_point() else 127)


def check_host_reads(tensors):
    for copy in list(_copies):
        if copy.is_download and any(_overlap(copy.pinned, tensor) for tensor in tensors):
            raise RuntimeError("A race: the host uses the target of a non-blocking download, and has not waited for it")


def _wait_for(clock, reason):
    count_wait(reason)
    _finish(clock)


def _finish(clock):
    with _lock:
        _finished.catch_up(clock)
        if ended := [copy for copy in _copies if _finished.has_passed(copy.launch)]:
            with bare():
                _end(ended)


def _end(copies):
    ended = set(map(id, copies))
    _copies[:] = [copy for copy in _copies if id(copy) not in ended]
    for copy in copies:
        if copy.is_download:
            copy.pinned.data.copy_(copy.values)
        elif not torch.allclose(copy.pinned, copy.values, rtol=0, atol=0, equal_nan=True):
            raise RuntimeError("A race: the host changed pinned memory before it had waited for the upload from it")


def _overlap(pinned, tensor):
    if storage_of(tensor) is not storage_of(pinned) or not (pinned.numel() and tensor.numel()):
        return False
    (start, end), (other_start, other_end) = _span(pinned), _span(tensor)
    return start < other_end and other_start < end


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
