"""Times of the head beside its peers, and with other tiles."""

import time
from functools import partial

import torch
from triton import OutOfResources

from bench.contenders import Case, Unavailable, head_contenders
from bench.divergences import Pair, divergence_contenders
from fastragen_kernels import group_stats
from fastragen_kernels.head.triton_backend import tiles
from tests.support.memory import workspace


def head(rig, width):
    case = Case(40 if rig.rehearse else 16384, width, rig.vocab, torch.bfloat16, rig.device.type)
    times = {"shape": str(case)}
    for direction, name, _, prepare in head_contenders("triton"):
        times[f"{direction}: {name}"] = measure(rig, partial(prepare, case))
    rewards, ids = case.inputs[3][:32], torch.arange(32, device=rig.device) % 8
    for backend in ("triton", "torch"):
        times[f"group_stats: {backend}"] = measure(rig, lambda b=backend: partial(group_stats, rewards, ids, 8, b))
    return times


def divergence(rig, width):
    pair = Pair(Case(40 if rig.rehearse else 16384, width, rig.vocab, torch.bfloat16, rig.device.type), "reverse")
    return {name: measure(rig, partial(prepare, pair)) for name, _, prepare in divergence_contenders("triton")}


def other_tiles(rig, width):
    """What to tune `tiles.py` by: the shipped tile of this chip beside some others."""
    case = Case(40 if rig.rehearse else 16384, width, rig.vocab, torch.bfloat16, rig.device.type)
    chip, times = tiles.chip_of(case.inputs[0].device), {}
    shipped = tiles.TILES[chip]
    try:
        for shape in [shipped.plain[:5], (128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 3)]:
            tiles.TILES[chip] = shipped._replace(plain=tiles.Tile(*shape, shipped.plain.descriptors))
            for direction, name, _, prepare in head_contenders("triton"):
                if (direction, name) in (("forward", "linear_logprobs"), ("forward and backward", "linear_loss")):
                    times[f"{shape} {direction}"] = measure(rig, partial(prepare, case))
    finally:
        tiles.TILES[chip] = shipped
    return times


def measure(rig, prepare):
    torch.cuda.empty_cache()
    try:
        size = workspace(function := prepare(), rig.device.type)[1]  # this also compiles
        if rig.rehearse:
            return "not timed"
        times = []
        for _ in range(5):
            torch.cuda.synchronize()
            started = time.perf_counter()
            function()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
    except (Unavailable, torch.OutOfMemoryError, OutOfResources) as reason:
        return f"not run: {str(reason)[:80]}"
    return {"ms": round(min(times) * 1e3, 3), "workspace MiB": size >> 20}
