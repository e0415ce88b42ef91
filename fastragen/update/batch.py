"""Episodes as flat tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from fastragen.episode import Episode
from fastragen.model.forest import Target


@dataclass
class Batch:
    episodes: list[Episode]
    device: torch.device
    # One entry for each sampled token: advantages, engine_logprobs, and as the algorithm needs them old_logprobs,
    # reference_logprobs, old_values and returns.
    columns: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def targets(self) -> list[Target]:
        return [Target(*sequence) for episode in self.episodes for sequence in episode.sequences()]

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(episode.sampled) for episode in self.episodes], device=self.device)

    def by_episode(self, column: Tensor) -> tuple[Tensor, ...]:
        return column.split([len(episode.sampled) for episode in self.episodes])

    def take(self, indices: Sequence[int]) -> "Batch":
        split = {name: self.by_episode(column) for name, column in self.columns.items()}
        columns = {name: torch.cat([parts[i] for i in indices]) for name, parts in split.items()}
        return Batch([self.episodes[i] for i in indices], self.device, columns)

    def split(self, most: int) -> list["Batch"]:
        """Into even mini-batches. Episodes keep their order, so that groups still share prefixes."""
        size, count = len(self.episodes), math.ceil(len(self.episodes) / most)
        return [self.take(range(size * i // count, size * (i + 1) // count)) for i in range(count)]


def average(reports: list[dict[str, float]], prefix: str) -> dict[str, float]:
    """The mini-batches' reports as a step's metrics."""
    metrics = {f"{prefix}/{name}": fmean(report[name] for report in reports) for name in reports[0]}
    return metrics | {f"{prefix}/updates": sum(math.isfinite(report["grad_norm"]) for report in reports)}
