"""Decide what each `auto` in a config means: the fastest settings that the memory estimate allows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from fastragen.config.schema import Config
from fastragen.errors import UserError
from fastragen.startup.estimate import USABLE_SHARE, Estimate, Settings, is_sharded
from fastragen.startup.machine import GIB, Machine
from fastragen.startup.shape import Shape
from fastragen_kernels.tree import Load

Value = TypeVar("Value")

# Past 16,384 tokens a pass's fixed costs no longer show. Below 4,096 they, and filling the trunks of more pieces, are
# taken to cost as much as recomputing.
_FULL_BUDGETS = (16384, 8192, 4096)
_SMALL_BUDGETS = (2048, 1024, 512)
_CPU_BUDGET = 4096
_CPU_VLLM_SHARE = 0.35  # of the host's memory
# The share of the usable memory that an update may plan to fill beside a kept engine. The trial pass runs before the
# engine holds anything, so it would not show that the estimate is too low.
_SHARE_WITH_ENGINE = 0.9


def choose(config: Config, shape: Shape, machine: Machine) -> Estimate:
    """Return the estimate for the fastest settings that fit, or else for those that need the least memory.

    On a CPU the choice does not depend on memory, so that a run gives the same bits on any machine.
    """
    estimates = [Estimate(config, shape, machine, settings) for settings in _candidates(config, shape, machine)]
    if machine.engine == "vllm":
        estimates = list(_with_vllm_shares(estimates))
    if not machine.is_gpu:
        return estimates[0]

    def excess(estimate: Estimate) -> int:
        # The settings hardly change the rollout's memory, so only without an update does that decide.
        parts = estimate.update() if shape.whole.trained else estimate.rollout()
        return max(0, sum(parts.values()) - estimate.usable)

    return _keeping_the_engine_if_free(min(estimates, key=excess))


def recomputation_rule(estimate: Estimate) -> Callable[[Load], bool] | None:
    """Return a predicate that says whether a pass recomputes its activations, or None if none ever does."""
    wanted = estimate.config.train.activation_checkpointing
    if wanted is False or (wanted is None and not estimate.machine.is_gpu):
        return None
    if wanted or not estimate.shape.shares_prefixes:
        return lambda _: True
    return estimate.must_recompute


def describe_settings(estimate: Estimate) -> str:
    settings = estimate.settings
    words = [f"{settings.token_budget:,} tokens a pass"]
    words.append("activations recomputed" if settings.recompute else "activations kept")
    if settings.fuse_layers:
        words.append("fused layers")
    if settings.keep_gathered:
        words.append("weights kept gathered")
    if settings.keeps_engine:
        words.append("the engine keeps its memory and graphs")
    if estimate.machine.engine == "vllm":
        between_rollouts = "sleeps between rollouts" if settings.vllm_sleeps else "stays awake"
        words.append(f"vLLM has {settings.vllm_share:g} of the memory and {between_rollouts}")
    return ", ".join(words)


def describe_memory(estimate: Estimate) -> str:
    peaks = [f"{sum(parts.values()) / GIB:.1f} GiB in the {name}" for name, parts in estimate.phases.items()]
    where = "GPU" if estimate.machine.is_gpu else "process"
    return f"Estimated memory for each {where}: {' and '.join(peaks)}, of {estimate.machine.available / GIB:.1f} GiB"


def describe_cache(estimate: Estimate) -> str:
    """Compare vLLM's cache with what is played at once, and say what follows if it starves."""
    held, needed = estimate.cache_tokens
    text = f"vLLM's cache holds about {held:,} tokens, and the episodes that it plays at once can reach {needed:,}."
    if estimate.cache_starves:
        text += " If they do, it starves: it evicts episodes and computes them again, which slows the rollout."
    elif estimate.vllm is not None and estimate.config.eval.every and held < estimate.vllm.validation.tokens:
        text += f" A validation's can reach {estimate.vllm.validation.tokens:,}, which would slow it."
    return text


def _keeping_the_engine_if_free(estimate: Estimate) -> Estimate:
    """Let the native engine keep its memory, and so its CUDA graphs, if that costs the update nothing."""
    config, shape, machine = estimate.config, estimate.shape, estimate.machine
    can_capture = machine.can_capture and machine.kernels == "triton" and shape.abilities.can_capture
    if not (machine.engine == "native" and config.rollout.cuda_graphs and can_capture and shape.whole.trained):
        return estimate
    if estimate.settings.recompute and config.train.activation_checkpointing is None:
        return estimate  # each pass recomputes only if it must, and with less memory more of them would
    keeping = replace(estimate, settings=replace(estimate.settings, keeps_engine=True))
    has_room = sum(keeping.phases["update"].values()) <= _SHARE_WITH_ENGINE * keeping.usable
    return keeping if has_room and keeping.fits else estimate


def _with_vllm_shares(estimates: list[Estimate]) -> Iterator[Estimate]:
    """Yield each estimate again, with a share of the memory for vLLM."""
    rollout = estimates[0].config.rollout
    update = 0
    if rollout.vllm_sleep is False and estimates[0].shape.whole.trained:
        # It cannot make way, so it leaves room for the leanest update that needs no small passes.
        full = [estimate for estimate in estimates if estimate.settings.token_budget not in _SMALL_BUDGETS]
        update = min(sum(estimate.phases["update"].values()) for estimate in full or estimates)
    for estimate in estimates:
        share = _automatic_share(estimate, update) if rollout.gpu_memory == "auto" else rollout.gpu_memory
        yield replace(estimate, settings=replace(estimate.settings, vllm_share=share))


def _automatic_share(estimate: Estimate, update: int) -> float:
    """Return the share that vLLM wants, within what the trainer leaves in the rollout and in an `update` beside it."""
    needs = estimate.vllm
    if needs is None:
        return _CPU_VLLM_SHARE
    percent = estimate.machine.memory / 100
    room = estimate.usable - max(update, sum(estimate.phases["rollout"].values()))
    share = min(math.ceil(needs.wanted / percent), math.floor(room / percent))
    # With less it could not start. The estimate then shows by how much the run is over.
    return min(max(share, math.ceil(needs.least / percent)) / 100, USABLE_SHARE)


def _candidates(config: Config, shape: Shape, machine: Machine) -> Iterator[Settings]:
    """All settings that the config allows, fastest first."""
    train = config.train
    parallel = config.parallel
    if train.fuse_layers is True and not shape.abilities.can_fuse:
        raise UserError(
            f"train.fuse_layers needs a model that shares prefixes and whose results fusing leaves as they are, which "
            f"{config.model.name} is not. Set train.fuse_layers=auto."
        )
    can_fuse = machine.is_gpu and machine.kernels == "triton" and shape.abilities.can_fuse
    (fuse,) = _allowed(train.fuse_layers, [can_fuse])

    # Between shards, gathering overlaps with computing. Casts on one rank and copies from the host do not.
    gains_by_keeping = machine.shards == 1 or parallel.cpu_offload
    can_keep = bool(shape.whole.trained) and is_sharded(config, machine.is_gpu, machine.ranks, machine.dtype)
    keeps = _allowed(parallel.keep_gathered, [True, False] if gains_by_keeping else [False]) if can_keep else [False]

    if train.activation_checkpointing is not None:
        recomputes = [train.activation_checkpointing]
    elif not machine.is_gpu:
        recomputes = [False]
    else:  # the estimate knows only what the tested architectures save
        recomputes = [False, True] if shape.shares_prefixes else [True]

    can_stay_awake = [False, True] if machine.is_gpu else [True]
    sleeps = _allowed(config.rollout.vllm_sleep, can_stay_awake) if machine.engine == "vllm" else [True]

    for budgets in (_FULL_BUDGETS, _SMALL_BUDGETS) if machine.is_gpu else ([_CPU_BUDGET],):
        for keep in keeps:
            for recompute in recomputes:
                for sleep in sleeps:
                    for budget in _allowed(train.token_budget, budgets):
                        yield Settings(budget, recompute, fuse, keep, sleep)


def _allowed(wanted: Value | Literal["auto"], automatic: Sequence[Value]) -> Sequence[Value]:
    return automatic if wanted == "auto" else [wanted]
