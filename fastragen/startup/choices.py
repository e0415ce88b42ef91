"""Decide what each `auto` in a config means: the fastest settings that the memory estimate allows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeVar

from fastragen.config import Config
from fastragen.errors import UserError
from fastragen.model.pieces import Load
from fastragen.startup.machine import GIB, Machine
from fastragen.startup.memory import Estimate, Settings, is_sharded
from fastragen.startup.shape import Shape

Value = TypeVar("Value")

# Past 16,384 tokens a pass's fixed costs no longer show. Below 4,096 they, and filling the trunks of more pieces, are
# taken to cost as much as recomputing.
_FULL_BUDGETS = (16384, 8192, 4096)
_SMALL_BUDGETS = (2048, 1024, 512)
_CPU_BUDGET = 4096


def choose(config: Config, shape: Shape, machine: Machine) -> Estimate:
    """The estimate for the chosen settings. If none fit, they are those that need the least memory.

    On a CPU the choice does not depend on memory, so that a run gives the same bits on any machine.
    """
    estimates = [Estimate(config, shape, machine, settings) for settings in _candidates(config, shape, machine)]
    if not machine.is_gpu:
        return estimates[0]

    def excess(estimate: Estimate) -> int:
        # The settings hardly change the rollout's memory, so only without an update does that decide.
        parts = estimate.update() if shape.whole.trained else estimate.rollout()
        return max(0, sum(parts.values()) - estimate.usable)

    return min(estimates, key=excess)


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
    if estimate.machine.engine == "vllm":
        words.append("vLLM sleeps between rollouts" if settings.vllm_sleeps else "vLLM stays awake")
    return ", ".join(words)


def describe_memory(estimate: Estimate) -> str:
    peaks = [f"{sum(parts.values()) / GIB:.1f} GiB in the {name}" for name, parts in estimate.phases.items()]
    where = "GPU" if estimate.machine.is_gpu else "process"
    return f"Estimated memory for each {where}: {' and '.join(peaks)}, of {estimate.machine.available / GIB:.1f} GiB"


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
