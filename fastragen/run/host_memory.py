"""How much of the host's memory is free, under the limits of the system, its control groups and this process."""

import math
import re
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_INTERVAL = 0.1  # seconds between two looks at the free memory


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
