"""The paper's rules for ending a run early. They read the metrics alone, so they keep no state."""

from statistics import fmean
from typing import Any

_BASELINE_STEPS = 10
_PATIENCE = 5


def reason_to_stop(history: list[dict[str, Any]], convention: str) -> str | None:
    key, patience = ("rollout/reward_variance", 5) if convention == "paper" else ("rollout/reward_std", 10)
    spread, success, kept = (
        [row[name] for row in history if name in row] for name in (key, "val/success", "rollout/groups_kept")
    )
    recent = spread[_BASELINE_STEPS:][-patience:]
    if len(recent) == patience and max(recent) < 0.1 * fmean(spread[:_BASELINE_STEPS]):
        return f"{key} has been under 10% of its early mean for {patience} steps"
    if len(success) >= _PATIENCE and max(success[-_PATIENCE:]) < 0.01:
        return f"validation success has been under 1% for {_PATIENCE} checks"
    if len(kept) >= _PATIENCE and not any(kept[-_PATIENCE:]):
        return f"the filter has kept nothing for {_PATIENCE} steps"
    return None
