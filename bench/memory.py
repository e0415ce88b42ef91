"""The most memory that a call holds at once, beyond what was there before it and what it returns."""

import gc
import itertools

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves


def workspace(function, device="cpu"):
    """The call's result, and those bytes."""
    gc.collect()  # or what an earlier call left could be freed during this one
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), function()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            result = function()
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        peak = max(itertools.accumulate(changes, initial=0))
    return result, max(0, peak - sum(leaf.nbytes for leaf in tree_leaves(result) if torch.is_tensor(leaf)))
