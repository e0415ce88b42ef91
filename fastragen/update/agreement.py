"""Check that every engine sampled from the trainer's weights."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from fastragen.episode import Episode
from fastragen.errors import RunError
from fastragen.update.batch import split_by_episode

_ENOUGH_TOKENS = 8


class EnginesDisagree(RunError):
    """An engine's log-probs are not the trainer's. Every rank finds so at the same point."""


class Gap(NamedTuple):
    """The absolute difference between an engine's log-probs and the trainer's, over one episode's fresh tokens."""

    episode: Episode
    mean: float
    tokens: int


def episodes_to_check(episodes: list[Episode], trained_on: list[Episode], version: int) -> list[Episode]:
    """Pick an episode that these weights sampled, from each engine that has no such one in the update.

    A broken engine's episodes tend to earn equal rewards, so the filter drops them, and the update would not notice.
    """
    checked = {episode.engine for episode in trained_on if not episode.stale_tokens(version)}
    fresh = (episode for episode in episodes if episode.engine not in checked and not episode.stale_tokens(version))
    return list({episode.engine: episode for episode in fresh}.values())


def gaps_of(episodes: list[Episode], logprobs: Tensor, version: int) -> list[Gap]:
    """Compare the log-probs of this version's weights with the engines', for the tokens that it sampled."""
    gaps = []
    for episode, own in zip(episodes, split_by_episode(logprobs.cpu(), episodes), strict=True):
        differences = (own - torch.tensor(episode.logprobs)).abs()
        if episode.stale_tokens(version):
            differences = differences[torch.tensor(episode.token_versions) == version]
        if len(differences):
            gaps.append(Gap(episode, differences.mean().item(), len(differences)))
    return gaps


def check_agreement(gaps: list[Gap], limit: float, step: int, may_be_few: bool) -> dict[str, float]:
    """Raise if any engine's mean log-prob gap is over `limit`, and otherwise return the metric of all engines' mean.

    Each engine is judged alone, so that sound ones cannot hide a broken one. If its tokens `may_be_few`, as when it
    had only some stale replies to finish, one badly rounded token does not stop the run.
    """
    by_engine = defaultdict(list)
    for own in gaps:
        by_engine[own.episode.engine].append(own)
    for engine, own_gaps in by_engine.items():
        gap = _mean_over_tokens(own_gaps)
        weight = min(1, sum(own.tokens for own in own_gaps) / _ENOUGH_TOKENS) if may_be_few else 1
        if not gap * weight <= limit:  # written so that NaN fails
            where = f" on rank {engine}" if len(by_engine) > 1 else ""
            raise EnginesDisagree(
                f"At step {step} the engine's log-probs differ from the trainer's by {gap:.3g} a token"
                f"{where}, over the limit of {limit:g}. That is too much for "
                "rounding: the weight sync has failed, or the engine computes this architecture differently. This "
                "step's episodes were not trained on. Try rollout.engine=native; if such a gap is normal for this "
                "model, raise rollout.max_logprob_gap."
            )
    return {"rollout/logprob_gap": _mean_over_tokens(gaps)} if gaps else {}


def _mean_over_tokens(gaps: list[Gap]) -> float:
    return fmean([gap.mean for gap in gaps], weights=[gap.tokens for gap in gaps])
