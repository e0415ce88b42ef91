"""SNR-aware filtering: train on the groups whose rewards vary most."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastragen.algo.arrays import as_integers, as_reals, as_strings
from fastragen.config.schema import check_convention, check_filter
from fastragen_kernels import group_stats

# Scores and thresholds that are equal on paper can differ in their last bits.
_DIGITS = 12
_ALMOST = 1 - 1e-11


@dataclass(frozen=True)
class FilterResult:
    kept: Any  # group ids, ascending: a tensor, or a list if they are strings
    mask: Tensor  # one bool for each reward, in the rewards' shape


def snr_filter(
    rewards: Any,
    group_ids: Any = None,
    strategy: str = "top_p",
    value: float = 0.9,
    mass: str = "linear",
    include_zero: bool = False,
    convention: str = "paper",
) -> FilterResult:
    """Choose the groups to train on. `rewards` is [P, G], or flat with `group_ids`: tensors, arrays or lists.

    Group ids are integers, or strings such as verl's `uid`.

    A group's score is the sample variance of its rewards (`convention="ragen"`: the standard deviation). Groups that
    score 0 are no candidates unless `include_zero` is set. Ties go to the lower id. The strategies keep:

        top_p      the best, until they hold `value` of the total score (`mass="softmax"`: of the scores' softmax);
                   a `value` of 1 or more keeps every candidate
        top_k      the best max(1, floor(value × P))
        top_k_abs  the best `value`
        min_p      those that score at least `value` × the best score
        none       everything
    """
    check_filter(strategy, value, mass)
    check_convention(convention)
    rewards = as_reals("rewards", rewards)
    if (labels := as_strings(group_ids)) is not None:
        texts, numbers = np.unique(labels, return_inverse=True)
        result = snr_filter(rewards, numbers.reshape(labels.shape), strategy, value, mass, include_zero, convention)
        return FilterResult(texts[result.kept.tolist()].tolist(), result.mask)
    if group_ids is None:
        if rewards.ndim != 2:
            raise ValueError(f"rewards must be [groups, episodes], or flat with group_ids, not {tuple(rewards.shape)}")
        group_ids = torch.arange(len(rewards), device=rewards.device)[:, None].expand_as(rewards)
    else:
        group_ids = as_integers("group_ids", group_ids).to(rewards.device)
        if group_ids.shape != rewards.shape:
            raise ValueError(f"group_ids has shape {tuple(group_ids.shape)}, but rewards has {tuple(rewards.shape)}")
    names, groups = group_ids.unique(return_inverse=True)
    _, variance, _ = group_stats(rewards.flatten(), groups.flatten(), len(names))
    keep = torch.zeros_like(names, dtype=torch.bool)
    keep[select_groups(variance.tolist(), strategy, value, mass, include_zero, convention)] = True
    return FilterResult(names[keep], keep[groups])


def select_groups(
    scores: list[float],
    strategy: str,
    value: float,
    mass: str,
    include_zero: bool,
    convention: str,
    keep: str = "largest",
    skip: float = 0,
    are_variances: bool = True,
) -> list[int]:
    """The indices of the groups to keep, ascending. `skip` passes over the best ranks, in the units of `value`."""
    if strategy == "none":
        return list(range(len(scores)))
    if are_variances and convention == "ragen":
        scores = [math.sqrt(score) for score in scores]
    sign = 1 if keep == "largest" else -1
    candidates = [group for group, score in enumerate(scores) if score != 0 or include_zero]
    candidates.sort(key=lambda group: -sign * float(f"{scores[group]:.{_DIGITS}g}"))
    ranked = [scores[group] for group in candidates]
    start = 0
    if not ranked:
        return []
    if strategy == "top_k":
        start = math.floor(skip * len(scores) / _ALMOST)
        stop = max(start + 1, math.floor((skip + value) * len(scores) / _ALMOST))
    elif strategy == "top_k_abs":
        start = int(skip)
        stop = int(skip + value)
    elif strategy == "min_p":
        stop = sum(score >= value * ranked[0] * _ALMOST for score in ranked)
    elif value >= 1:
        stop = len(ranked)
    elif mass == "softmax":
        weights = [math.exp(sign * (score - ranked[0])) for score in ranked]
        stop = max(1, _count_to_reach(weights, value * math.fsum(weights)))
    else:
        stop = _count_to_reach(ranked, value * math.fsum(ranked) - (0.01 if convention == "ragen" else 0))
    return sorted(candidates[start:stop])


def _count_to_reach(weights: list[float], threshold: float) -> int:
    return sum(total < threshold * _ALMOST for total in accumulate(weights[:-1], initial=0.0))
