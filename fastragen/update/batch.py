"""Episodes as flat tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from torch import Tensor

from fastragen.episode import Episode
from fastragen_kernels.tree import Target


@dataclass
class Batch:
    """Each tensor has one entry for each sampled token, with the episodes laid end to end."""

    episodes: list[Episode]
    engine_logprobs: Tensor
    advantages: Tensor
    returns: Tensor
    old_logprobs: Tensor | None = None  # under the step's first weights; None while those are the current ones
    reference_logprobs: Tensor | None = None  # with a KL term
    old_values: Tensor | None = None  # with a critic

    @cached_property
    def targets(self) -> list[Target]:
        return targets_of(self.episodes)

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(episode.sampled) for episode in self.episodes], device=self.advantages.device)

    def spans(self) -> list[slice]:
        """Where each episode lies in the tensors."""
        return [slice(start, stop) for start, stop in pairwise(self._offsets)]

    def take(self, indices: Sequence[int]) -> "Batch":
        """A batch of the episodes at these indices."""
        spans = [slice(self._offsets[index], self._offsets[index + 1]) for index in indices]
        changes = {}
        for field in fields(self):
            column = getattr(self, field.name)
            if isinstance(column, Tensor):
                changes[field.name] = torch.cat([column[span] for span in spans])
        return replace(self, episodes=[self.episodes[index] for index in indices], **changes)

    def split(self, most: int) -> list["Batch"]:
        """Cut into even mini-batches of up to `most` episodes. The order is kept, so groups still share prefixes."""
        size = len(self.episodes)
        count = math.ceil(size / most)
        return [self.take(range(size * i // count, size * (i + 1) // count)) for i in range(count)]

    @cached_property
    def _offsets(self) -> list[int]:
        """Where each episode starts in the tensors, and then where the last one ends."""
        return [0, *accumulate(len(episode.sampled) for episode in self.episodes)]


def targets_of(episodes: list[Episode]) -> list[Target]:
    """What to score, so as to get a value for each sampled token."""
    return [Target(tokens, sampled) for episode in episodes for tokens, sampled in episode.sequences()]


def split_by_episode(column: Tensor, episodes: list[Episode]) -> tuple[Tensor, ...]:
    return column.split([len(episode.sampled) for episode in episodes])


def average(reports: list[dict[str, float]], prefix: str) -> dict[str, float]:
    """Average the mini-batches' reports into a step's metrics, and count the optimizer steps that were made."""
    metrics = {f"{prefix}/{name}": fmean(report[name] for report in reports if name in report) for name in reports[0]}
    return metrics | {f"{prefix}/updates": sum(math.isfinite(report["grad_norm"]) for report in reports)}
