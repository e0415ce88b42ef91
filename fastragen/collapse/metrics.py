"""Mutual information between inputs and reasoning, and its kin, from a matrix of cross scores."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastragen.algo.arrays import as_integers, as_reals
from fastragen.config.schema import check_convention
from fastragen_kernels import mi_row_stats

ZSCORE_EPSILON = 1e-3


def collapse_metrics(
    scores: Any,
    source: Any,
    lengths: Any,
    prompt_ids: Sequence[Hashable] | None = None,
    convention: str = "paper",
    *,
    backend: str = "auto",
) -> dict[str, float]:
    """Collapse metrics, under RAGEN's names, from `scores[r, p] = log p(reasoning r | prompt p)`.

    `source[r]` is the column of the prompt that produced reasoning r, and `lengths[r]` its length in tokens.
    `prompt_ids` has one label for each column, equal for identical prompts. docs/reference/metrics.md defines the keys.
    """
    check_convention(convention)
    scores = as_reals("scores", scores)
    source = as_integers("source", source).to(scores.device)
    lengths = as_reals("lengths", lengths).to(scores.device)
    _check(scores, source, lengths)
    columns = scores.shape[1]
    labels = _column_labels(prompt_ids, columns).to(scores.device)

    stats = mi_row_stats(scores, source, labels, backend)
    matched_seq = stats.matched
    marginal_seq = stats.marginal
    matched = matched_seq / lengths
    marginal = marginal_seq / lengths
    if convention == "ragen":
        marginal = mi_row_stats(scores / lengths[:, None], source, labels, backend).marginal

    metrics = {
        "mi_upper_bound": math.log(columns),
        "matched_log_prob_mean": matched.mean().item(),
        "marginal_log_prob_mean": marginal.mean().item(),
    }
    for suffix, own, mixture in (("", matched, marginal), ("_seq", matched_seq, marginal_seq)):
        information = (own - mixture).mean().item()
        spread = mixture.std(correction=0).item()
        metrics[f"mi{suffix}_estimate"] = information
        metrics[f"conditional_entropy{suffix}_est"] = -own.mean().item()
        metrics[f"reasoning_entropy{suffix}_est"] = -mixture.mean().item()
        metrics[f"marginal_std{suffix}"] = spread
        metrics[f"mi_zscore{suffix}"] = information / (spread + ZSCORE_EPSILON)
    ranks = torch.stack([stats.rank, stats.ties, stats.own_ties], 1).tolist()
    return metrics | _retrieval(ranks, labels.bincount()[labels[source]].tolist(), columns, convention)


def _retrieval(ranks: list[list[int]], copies: list[int], columns: int, convention: str) -> dict[str, float]:
    """How often a correct column is among the best k, with ties broken at random, in expectation."""
    rows = len(ranks)
    metrics = {}
    for k in (1, 2, 4, 8):
        accuracy = math.fsum(_chance_of_hit(ties, hits, k - above) for above, ties, hits in ranks) / rows
        if convention == "paper":
            chance = math.fsum(_chance_of_hit(columns, count, k) for count in copies) / rows
        else:
            chance = math.fsum(min(1, k * count / columns) for count in copies) / rows
        suffix = f"@{k}" if k > 1 else ""
        metrics[f"retrieval_accuracy{suffix}"] = accuracy
        metrics[f"retrieval_chance_level{suffix}"] = chance
        metrics[f"retrieval_above_chance{suffix}"] = accuracy - chance
    return metrics


def _chance_of_hit(population: int, hits: int, draws: int) -> float:
    draws = min(max(draws, 0), population)
    ways = math.comb(population, draws)
    return (ways - math.comb(population - hits, draws)) / ways


def _column_labels(prompt_ids: Any, columns: int) -> Tensor:
    if prompt_ids is None:
        return torch.arange(columns)
    names = [label.tolist() if hasattr(label, "tolist") else label for label in prompt_ids]
    if len(names) != columns:
        raise ValueError(f"prompt_ids needs one label for each of the {columns} columns, but has {len(names)}")
    return torch.tensor([names.index(name) for name in names])


def _check(scores: Tensor, source: Tensor, lengths: Tensor) -> None:
    if scores.ndim != 2 or not scores.numel():
        raise ValueError(f"scores must be a non-empty [reasonings, prompts] matrix, not {tuple(scores.shape)}")
    rows, columns = scores.shape
    for name, values in (("source", source), ("lengths", lengths)):
        if values.shape != (rows,):
            raise ValueError(f"{name} needs one entry for each of the {rows} rows, but has shape {tuple(values.shape)}")
    if not ((source >= 0) & (source < columns)).all():
        raise ValueError(f"source must hold column numbers from 0 to {columns - 1}")
    if not ((lengths >= 1) & lengths.isfinite()).all():
        raise ValueError("lengths must be at least 1; leave empty reasonings out")
    if not (scores < torch.inf).all() or not scores.gather(1, source[:, None]).isfinite().all():
        raise ValueError("scores must be finite, except for −inf under a prompt other than the source")
