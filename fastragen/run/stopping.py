"""The paper's rules for ending a run early. They read the metrics alone, so a resumed run judges alike."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple

_BASELINE_STEPS = 10
_PATIENCE = 5
_SOLVED = 0.9
_SCREENED_PATIENCE = 4  # times as many steps, since the variance is then measured on far fewer episodes


class Ending(NamedTuple):
    """Why a run ends."""

    reason: str
    override: str | None = None  # for a run that ends early, the setting with which it would go on
    is_failure: bool = False


class EarlyStopping:
    def __init__(
        self, convention: str, history: Iterable[dict[str, Any]] = (), after_step: int = 0, remedied_after: int = 0
    ) -> None:
        """Steps up to `after_step` are ignored. Those up to `remedied_after` count only in the variance's baseline."""
        self._spread_key = "rollout/reward_variance" if convention == "paper" else "rollout/reward_std"
        self._spread_patience = 5 if convention == "paper" else 10
        self._after_step = after_step
        self._remedied_after = max(after_step, remedied_after)
        self._spreads: list[float] = []
        self._is_screened = False
        keys = self._spread_key, "val/success", "rollout/groups_kept", "train/success"
        self._series: dict[str, list[float]] = {key: [] for key in keys}
        for row in history:
            self.add(row)

    def add(self, row: dict[str, Any]) -> None:
        """Take in a step's metrics, or a further part of them."""
        self._is_screened |= "screen/completed" in row
        if self._spread_key in row and (not self._after_step or row["step"] > self._after_step):
            self._spreads.append(row[self._spread_key])
        if not self._remedied_after or row["step"] > self._remedied_after:
            for key in self._series.keys() & row.keys():
                self._series[key].append(row[key])

    def reason_to_stop(self) -> str | None:
        """Return the rule that the run has met, in words, or None."""
        spread = self._series[self._spread_key]
        validated = self._series["val/success"]
        kept = self._series["rollout/groups_kept"]
        patience = self._spread_patience * (_SCREENED_PATIENCE if self._is_screened else 1)
        has_baseline = len(self._spreads) >= _BASELINE_STEPS + patience and len(spread) >= patience
        if len(validated) >= _PATIENCE and max(validated[-_PATIENCE:]) < 0.01:
            return f"Stopped early: validation success has been under 1% for {_PATIENCE} checks"
        if has_baseline and max(spread[-patience:]) < 0.1 * fmean(self._spreads[:_BASELINE_STEPS]):
            rule = f"{self._spread_key} has been under 10% of its early mean for {patience} steps"
        elif len(kept) >= _PATIENCE and not any(kept[-_PATIENCE:]):
            rule = f"the filter has kept nothing for {_PATIENCE} steps"
        else:
            return None
        # Rewards stop varying when nothing succeeds, but also when everything does.
        rate = fmean(self._series["train/success"][-_PATIENCE:])
        return f"{'Solved' if rate >= _SOLVED else 'Stopped early'}: {rule}, with training success at {rate:.0%}"
