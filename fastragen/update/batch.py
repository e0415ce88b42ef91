"""Episodes as flat tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, islice, pairwise
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fastragen.algo.losses import token_weights
from fastragen.episode import Episode
from fastragen.model.scoring import RestrictedTarget
from fastragen_kernels.tree import Target

_OF_WHOLE_MINI_BATCHES = "loss", "policy_loss", "teacher_divergence", "grad_norm", "lr"


@dataclass
class Batch:
    """Each tensor has one entry for each sampled token of the `episodes`, which are laid end to end."""

    episodes: list[Episode]
    engine_logprobs: Tensor
    advantages: Tensor
    returns: Tensor
    old_logprobs: Tensor | None = None  # under the step's first weights; None while those are the current ones
    reference_logprobs: Tensor | None = None  # with a KL term
    old_values: Tensor | None = None  # with a critic
    unkept: list[Episode] = field(default_factory=list)  # further episodes, which only a teacher's term applies to
    policy_scale: float = 1.0  # makes up for their share of the mean, in the other terms

    @classmethod
    def without_advantages(cls, episodes: list[Episode], device: torch.device) -> "Batch":
        unused = torch.zeros(sum(len(episode.sampled) for episode in episodes), device=device)
        return cls(episodes, unused, unused, unused)

    @cached_property
    def targets(self) -> list[Target]:
        return targets_of(self.episodes)

    @cached_property
    def lengths(self) -> Tensor:
        return lengths_of(self.episodes, self.advantages.device)

    def spans(self) -> list[slice]:
        """Where each episode lies in the tensors."""
        return [slice(start, stop) for start, stop in pairwise(self._offsets)]

    def take(self, indices: Sequence[int]) -> "Batch":
        """A batch of the episodes at these indices."""
        spans = [slice(self._offsets[index], self._offsets[index + 1]) for index in indices]
        changes: dict[str, Any] = {}
        for name in (own.name for own in fields(self)):
            if isinstance(column := getattr(self, name), Tensor):
                changes[name] = torch.cat([column[:0], *(column[span] for span in spans)])
        return replace(self, episodes=[self.episodes[index] for index in indices], **changes)

    def split(self, most: int) -> list["Batch"]:
        """Cut into even mini-batches of up to `most` episodes. The order is kept, so groups still share prefixes."""
        return [self.take(part) for part in _even_parts(len(self.episodes), most)]

    def split_among(self, played: list[Episode], most: int, averaging: str) -> list["Batch"]:
        """Cut all that was `played` into mini-batches. The episodes that this batch lacks are their `unkept` ones.

        The policy's terms stay a mean over the kept episodes of the whole step, however the mini-batches divide those.
        """
        indices = {id(episode): index for index, episode in enumerate(self.episodes)}
        unkept = [episode for episode in played if id(episode) not in indices]
        scale = 1.0
        if self.episodes:
            lengths = (lengths_of(own, torch.device("cpu")) for own in (self.episodes, self.episodes + unkept))
            alone, among_all = (token_weights(own, averaging)[0].item() for own in lengths)
            scale = alone / among_all
        batches = []
        for part in _even_parts(len(played), most):
            members = played[part.start : part.stop]
            kept = self.take([indices[id(episode)] for episode in members if id(episode) in indices])
            batches.append(replace(kept, unkept=[own for own in members if id(own) not in indices], policy_scale=scale))
        return batches

    @cached_property
    def _offsets(self) -> list[int]:
        """Where each episode starts in the tensors, and then where the last one ends."""
        return [0, *accumulate(len(episode.sampled) for episode in self.episodes)]


def _even_parts(size: int, most: int) -> list[range]:
    count = math.ceil(size / most)
    return [range(size * i // count, size * (i + 1) // count) for i in range(count)]


def lengths_of(episodes: list[Episode], device: torch.device) -> Tensor:
    return torch.tensor([len(episode.sampled) for episode in episodes], dtype=torch.long, device=device)


def targets_of(episodes: list[Episode]) -> list[Target]:
    """What to score, so as to get a value for each sampled token."""
    targets = []
    for episode in episodes:
        sets = map(episode.token_sets.get, episode.sampled)
        for tokens, sampled in episode.sequences():
            own = list(islice(sets, len(sampled))) if episode.token_sets else None
            targets.append(Target(tokens, sampled) if own is None else RestrictedTarget(tokens, sampled, own))
    return targets


def split_by_episode(column: Tensor, episodes: list[Episode]) -> tuple[Tensor, ...]:
    return column.split([len(episode.sampled) for episode in episodes])


def average(reports: list[dict[str, float]], prefix: str, kept_shares: Sequence[float] = ()) -> dict[str, float]:
    """Average the mini-batches' reports into a step's metrics, and count the optimizer steps that were made.

    Figures of the kept episodes are weighted by `kept_shares`, the share of those in each mini-batch.
    """
    shares = kept_shares or [1.0] * len(reports)
    metrics = {}
    for name in dict.fromkeys(name for report in reports for name in report):
        pairs = [(report[name], share) for report, share in zip(reports, shares, strict=True) if name in report]
        values, weights = zip(*pairs, strict=True)
        metrics[f"{prefix}/{name}"] = fmean(values, None if name in _OF_WHOLE_MINI_BATCHES else weights)
    return metrics | {f"{prefix}/updates": sum(math.isfinite(report["grad_norm"]) for report in reports)}
