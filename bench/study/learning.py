"""The part of the study in which the agent learns: each run's record, and the tables from those."""

from itertools import accumulate
from statistics import fmean

import numpy as np

from bench.study.answers import Arms, column
from bench.study.plan import Run
from bench.study.records import POOLED, Record
from bench.study.stats import bootstrap, mean, table
from fastragen.cli.report.runs import read_run
from fastragen.collapse.alarm import FIRST_TURN

UNSCREENED = "top_p"


def record_of(run: Run) -> Record:
    logged = read_run(run.folder, run.arm)
    steps, success = logged.series("val/success")
    mi = logged.series(f"{FIRST_TURN}/mi_seq_estimate")[1]

    def so_far(key: str) -> list[float]:
        totals = list(accumulate(logged.series(key)[1], initial=0))
        return [totals[step] for step in steps]

    return {
        "seed": run.seed,
        "final_success": fmean(success[-POOLED:]),
        "peak_success": max(success),
        "early_mi": fmean(mi[:POOLED]),
        "final_mi": fmean(mi[-POOLED:]),
        "updates": sum(logged.series("train/updates")[1]),
        "episodes": fmean(logged.series("train/episodes")[1]),
        "groups_kept": fmean(logged.series("rollout/groups_kept")[1]),
        "decoding_steps": fmean(logged.series("time/decoding_steps")[1]),
        "step": steps,
        "success": success,
        "tokens": so_far("tokens/rollout_sampled"),
        "seconds": so_far("time/step"),
    }


def tables(arms: Arms) -> list[str]:
    return [outcomes(arms), differences(arms), costs(arms), savings(arms)]


def outcomes(arms: Arms) -> str:
    rows = []
    for arm, records in arms.items():
        final = column(records, "final_success")
        rise = mean(final - column(records, "success")[:, 0], "+.3f")
        mi = (mean(column(records, key)) for key in ("early_mi", "final_mi"))
        rows.append((f"`{arm}`", mean(final, ".3f"), rise, mean(column(records, "peak_success"), ".3f"), *mi))
    return table(("Arm", "Final success", "Rise", "Peak", "Early MI", "Final MI"), rows)


def differences(arms: Arms) -> str:
    keys = "final_success", "peak_success", "final_mi"
    rows = [
        (f"`{first}` minus `{second}`", *(mean(column(arms[first], k) - column(arms[second], k), "+.3f") for k in keys))
        for first, second in (("top_p", "none"), ("screened", "top_p"))
    ]
    return table(("Paired by seed", "Final success", "Peak", "Final MI"), rows)


def costs(arms: Arms) -> str:
    rows = [
        (
            f"`{arm}`",
            " to ".join(map(str, np.unique(np.sort(column(records, "updates").astype(int))[[0, -1]]))),
            *(f"{column(records, key).mean():.1f}" for key in ("episodes", "groups_kept", "decoding_steps")),
            f"{column(records, 'tokens')[:, -1].mean() / 1000:.0f}",
            f"{column(records, 'seconds')[:, -1].mean():.0f}",
        )
        for arm, records in arms.items()
    ]
    header = "Optimizer steps", "Episodes a step", "Groups trained", "Decoding steps", "Sampled tokens, thousands"
    return table(("Arm", *header, "Seconds"), rows)


def savings(arms: Arms) -> str:
    """How many times less each arm has spent than the unscreened one's whole run, on first reaching its final success.

    That arm's own row shows how much of this comes from a curve that flattens, and from noise.
    """

    def saving(arm: str, cost: str, seeds: np.ndarray) -> float:
        target = column(arms[UNSCREENED], "final_success")[seeds].mean()
        spent, success = (column(arms[arm], key)[seeds].mean(0) for key in (cost, "success"))
        return column(arms[UNSCREENED], cost)[seeds, -1].mean() / cost_to_reach(target, spent, success)

    count = len(arms[UNSCREENED])
    rows = [
        (f"`{arm}`", *(bootstrap(lambda seeds, a=arm, c=c: saving(a, c, seeds), count) for c in ("tokens", "seconds")))
        for arm in arms
    ]
    return table(("Arm", "Times fewer sampled tokens", "Times less time"), rows)


def cost_to_reach(target: float, spent: np.ndarray, success: np.ndarray) -> float:
    """Where the line through the validations first reaches `target`. It is infinite if it never does."""
    reached = np.flatnonzero(success[1:] >= target)
    if not len(reached):
        return np.inf
    pair = slice(reached[0], reached[0] + 2)
    return float(np.interp(target, success[pair], spent[pair]) if success[reached[0]] < target else spent[1])
