"""The paper's rules for ending a run early. They read the metrics alone, so they keep no state."""

from statistics import fmean
from typing import Any

_BASELINE_STEPS = 10
_PATIENCE = 5
_SOLVED = 0.9


def reason_to_stop(history: list[dict[str, Any]], convention: str) -> str | None:
    """Rewards stop varying when nothing succeeds, but also when everything does."""
    key, patience = ("rollout/reward_variance", 5) if convention == "paper" else ("rollout/reward_std", 10)
    spread, validated, kept, success = (
        [row[name] for row in history if name in row]
        for name in (key, "val/success", "rollout/groups_kept", "train/success")
    )
    recent = spread[_BASELINE_STEPS:][-patience:]
    if len(validated) >= _PATIENCE and max(validated[-_PATIENCE:]) < 0.01:
        return f"Stopped early: validation success has been under 1% for {_PATIENCE} checks"
    if len(recent) == patience and max(recent) < 0.1 * fmean(spread[:_BASELINE_STEPS]):
        rule = f"{key} has been under 10% of its early mean for {patience} steps"
    elif len(kept) >= _PATIENCE and not any(kept[-_PATIENCE:]):
        rule = f"the filter has kept nothing for {_PATIENCE} steps"
    else:
        return None
    rate = fmean(success[-_PATIENCE:])
    return f"{'Solved' if rate >= _SOLVED else 'Stopped early'}: {rule}, with training success at {rate:.0%}"
