"""Say what the engine has waited for, if it was idle for most of a rollout, and which key would help."""

from collections.abc import Mapping, Sequence

from fastragen.config.schema import Config
from fastragen.rollout.runtime.scheduler import BLOCKED, COMPUTING, IDLE

_NEGLIGIBLE = 1.0  # seconds


def explain_idleness(
    row: Mapping[str, float], ranks: Sequence[Mapping[str, float]], config: Config
) -> tuple[str, str] | None:
    """Return a notice and its kind, given a step's row and each rank's costs in its rollout."""
    costs = max(ranks, key=lambda own: sum(_causes(own).values()))
    causes = _causes(costs)
    waited = sum(causes.values())
    if waited < max(_NEGLIGIBLE, row["time/rollout"] / 2, row["time/update"] / 2):
        return None
    kind, _, cause = max(causes, key=causes.__getitem__).partition(":")
    if kind == IDLE:
        remedy = _for_slow_calls(config, is_short_of_places=2 * costs["without_places"] > waited)
    else:
        remedy = {
            BLOCKED: "It is called in the main loop, where nothing else runs meanwhile. If it is safe on threads, set "
            "env.blocking=true.",
            COMPUTING: "It computes in the main loop, where nothing else runs meanwhile. If it releases Python's lock, "
            "or can be moved to a server, set env.blocking=true.",
        }[kind]
    return (
        f"The engine was idle for {waited:.1f} s of a rollout's {row['time/rollout']:.1f} s, mostly waiting for "
        f"{cause}. {remedy}",
        f"idle engine: {remedy[:20]}",
    )


def _causes(costs: Mapping[str, float]) -> dict[str, float]:
    return {key: seconds for key, seconds in costs.items() if key.partition(":")[2]}


def _for_slow_calls(config: Config, is_short_of_places: bool) -> str:
    rollout = config.rollout
    if is_short_of_places:
        return f"Other episodes could not start meanwhile. Raise rollout.max_active, which is {rollout.max_active}."
    deadline = "rollout.episode_timeout gives up on the slowest episodes."
    if config.filter.screen or config.algorithm.traits.resamples:
        return deadline
    if rollout.staleness:
        return f"A rollout.staleness above {rollout.staleness} plays more batches meanwhile, and {deadline}"
    return f"With rollout.staleness=2 or more, later batches play meanwhile, and {deadline}"
