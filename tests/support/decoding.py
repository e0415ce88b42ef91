"""Batches for the decoding kernels, and what their plans ask for."""

from itertools import pairwise

import numpy as np

from fastragen_kernels.decoding.plan import READ_FIELDS, plan_reads
from fastragen_kernels.decoding.runs import Batch
from fastragen_kernels.tree.forest import common_prefix


def batch_of(paths, queries):
    """Return the batch of these paths, which come depth first, and their table."""
    lengths = np.array([len(path) for path in paths])
    overlaps = np.array([0, *(common_prefix(*pair) for pair in pairwise(paths))])
    batch = Batch(lengths.cumsum() - lengths, lengths, overlaps, np.array(queries))
    return batch, np.concatenate(paths, dtype=np.int32)


def groups_behind(groups, members, prompt, tail):
    """Return the paths of groups that each share a prompt of their own, and one query for each."""
    prompts = 1 + np.arange(groups * prompt).reshape(groups, prompt)
    tails = 1 + prompts.size + np.arange(groups * members * tail).reshape(tail, -1).T  # a step takes a slot for each
    return [np.r_[prompts[number // members], own] for number, own in enumerate(tails)], [1] * len(tails)


def reads_in(plan):
    rows = plan[plan[0] :].reshape(-1, len(READ_FIELDS)).tolist()
    return [dict(zip(READ_FIELDS, row, strict=True)) for row in rows]


def keys_requested(batch, tiling):
    """Count the keys that a step's programs load for each key head. The splits of a run load it once between them."""
    lengths = dict(zip(batch.starts.tolist(), batch.lengths.tolist(), strict=True))
    reads = [read for read in reads_in(plan_reads(batch, tiling)) if not read["split"]]
    return sum(min(read["high"], lengths[read["path"]]) - read["low"] for read in reads)
