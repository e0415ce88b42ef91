"""Statistics of rewards in ragged groups, and of the rows of the cross-score matrix."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from fastragen_kernels.arguments import check_floats, check_integers, check_ranges, check_tensors
from fastragen_kernels.devices import uses_triton

_MOST_GROUPS = 2**28  # past this, the ids are hashes or the like, and the results alone would take over 4 GB


def group_stats(
    rewards: Tensor, group_ids: Tensor, num_groups: int | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, sample variance and count of each group, each [num_groups].

    `rewards` and `group_ids` are [N], in any order; the order does not change a single bit of the result. The variance
    is exactly 0 for equal rewards or a group of one, and all three are 0 for an empty group. Sums are taken in
    float64. Mean and variance are float64 if the rewards are, and fp32 otherwise; they carry no gradient.
    """
    check_tensors(rewards=rewards, group_ids=group_ids)
    check_integers("group_ids", group_ids)
    triton = uses_triton(backend, rewards.device)
    if rewards.is_complex():
        raise TypeError(f"rewards must be real, not {rewards.dtype}")
    if rewards.ndim != 1 or rewards.shape != group_ids.shape:
        raise ValueError(
            f"rewards and group_ids must both be [N], not {tuple(rewards.shape)} and {tuple(group_ids.shape)}"
        )
    if num_groups is None:
        num_groups = max(int(group_ids.max()), 0) + 1 if len(group_ids) else 0
    elif operator.index(num_groups) < 0:
        raise ValueError(f"num_groups cannot be negative, but is {num_groups}")
    if num_groups > max(_MOST_GROUPS, len(rewards)):
        raise ValueError(
            f"the results have an entry for each id from 0 up, which makes {num_groups:,} groups for {len(rewards):,} "
            "rewards. Number the groups from 0, as with group_ids.unique(return_inverse=True)[1]"
        )
    group_ids = group_ids.long()
    finite = rewards.isfinite()
    if check_ranges(finite, group_ids=(group_ids, num_groups)) not in (None, len(rewards)):
        index = int((~finite).nonzero()[0])
        raise ValueError(f"rewards must be finite, but reward {index} is {rewards[index].item()}")

    values, order = rewards.detach().double().sort()
    values, offsets = sort_into_segments(values, group_ids[order], num_groups)
    if not len(values):
        mean, variance = values.new_zeros(2, num_groups)
    elif triton:
        from fastragen_kernels.head.triton_backend.statistics import group_moments

        mean, variance = group_moments(values, offsets)
    else:
        mean, variance = _group_moments(values, offsets)
    dtype = torch.float64 if rewards.dtype == torch.float64 else torch.float32
    return mean.to(dtype), variance.to(dtype), offsets.diff()


class RowStats(NamedTuple):
    matched: Tensor  # the score in the source's column
    marginal: Tensor  # the logmeanexp of the row
    rank: Tensor  # how many columns beat the best of the row's own; 0 is first place
    ties: Tensor  # how many columns equal that score, itself included
    own_ties: Tensor  # how many of those are the row's own


def mi_row_stats(scores: Tensor, source: Tensor, prompt_ids: Tensor | None = None, backend: str = "auto") -> RowStats:
    """Statistics, each [R], of `scores` [R, P], where row r came from the prompt in column `source[r]`.

    `prompt_ids` [P] holds integers, equal for identical prompts; a row's own columns are those like its source. Sums
    are taken in float64. The two scores are float64 if `scores` is, and fp32 otherwise; they carry no gradient.
    Scores may be −inf, but not NaN.
    """
    check_tensors(scores=scores, source=source, **({} if prompt_ids is None else {"prompt_ids": prompt_ids}))
    check_floats(scores=scores)
    if scores.ndim != 2 or not scores.shape[1]:
        raise ValueError(f"scores must be [reasonings, prompts], with a prompt or more, not {tuple(scores.shape)}")
    rows, columns = scores.shape
    if prompt_ids is None:
        prompt_ids = torch.arange(columns, device=scores.device)
    for name, tensor, size in (("source", source, rows), ("prompt_ids", prompt_ids, columns)):
        check_integers(name, tensor)
        if tensor.shape != (size,):
            raise ValueError(f"{name} must have shape ({size},), not {tuple(tensor.shape)}")
    check_ranges(source=(source, columns))
    scores = scores.detach()
    source = source.long()
    if uses_triton(backend, scores.device) and rows:
        from fastragen_kernels.head.triton_backend.statistics import row_stats

        values, counts = row_stats(scores.contiguous(), source.contiguous(), prompt_ids.long().contiguous())
    else:
        values, counts = _row_stats(scores.double(), source, prompt_ids)
    return RowStats(*values.to(torch.promote_types(scores.dtype, torch.float32)), *counts)


def sort_into_segments(values: Tensor, ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Order `values` by id, stably. Those with id i end up in `[offsets[i], offsets[i + 1])`."""
    ids, order = ids.sort(stable=True)
    return values[order], torch.searchsorted(ids, torch.arange(size + 1, device=ids.device))


def _group_moments(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    count = offsets.diff()

    def total(terms: Tensor) -> Tensor:
        return torch.segment_reduce(terms, "sum", offsets=offsets, unsafe=True)

    def spread(per_group: Tensor) -> Tensor:
        return per_group.repeat_interleave(count, output_size=len(values))

    # Measuring from a member of the group makes equal rewards cancel exactly.
    origin = values[offsets[:-1].clamp(max=len(values) - 1)].where(count > 0, 0)
    shifted = values - spread(origin)
    centre = total(shifted) / count.clamp(min=1)
    return origin + centre, total((shifted - spread(centre)).square()) / (count - 1).clamp(min=1)


def _row_stats(scores: Tensor, source: Tensor, prompt_ids: Tensor) -> tuple[Tensor, Tensor]:
    peak = scores.amax(1).nan_to_num(neginf=0)
    # The mean is taken inside the log, so that a row of equal scores gives exactly that score.
    marginal = peak + (scores - peak[:, None]).exp().mean(1).log()
    own = prompt_ids == prompt_ids[source, None]
    best = scores.where(own, -torch.inf).amax(1, keepdim=True)
    counts = torch.stack([scores > best, scores == best, (scores == best) & own]).sum(2)
    return torch.stack([scores.gather(1, source[:, None])[:, 0], marginal]), counts
