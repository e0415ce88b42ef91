"""What a program has asked of the simulated device."""

import json
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.support.simulated.places import now

_LABEL = "Simulated device: "
_NOT_THE_CALLER = str(Path(__file__).parent), str(Path(torch.__file__).parent)


@dataclass
class Activity:
    operators: Counter = field(default_factory=Counter)  # PyTorch's, by name, without views and replays
    kernels: Counter = field(default_factory=Counter)  # Triton's, likewise
    replayed: Counter = field(default_factory=Counter)  # operators and kernels that graphs have run
    waits: Counter = field(default_factory=Counter)  # of the host for the device, by the line and the reason
    graphs: Counter = field(default_factory=Counter)  # "captures" and "replays"

    def clear(self):
        for counts in vars(self).values():
            counts.clear()

    def as_line(self):
        return f"{_LABEL}{json.dumps(vars(self))}\n"

    @classmethod
    def all_in(cls, output):
        """Read what `as_line` has written into a job's output."""
        lines = [line.partition(_LABEL)[2] for line in output.splitlines() if _LABEL in line]
        return [cls(**{name: Counter(counts) for name, counts in json.loads(line).items()}) for line in lines]


activity = Activity()
_warns = False


def set_sync_debug_mode(mode):
    global _warns
    _warns = mode not in (0, "default")


def count_wait(reason):
    """Count a wait of the host for the device, or raise if a graph is being captured."""
    if now.graph is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({reason})")
    if _warns:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    file = "/".join(Path(frame.f_code.co_filename).parts[-2:])
    activity.waits[f"{file}:{frame.f_lineno} {reason}"] += 1
