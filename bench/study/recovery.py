"""The part of the study on warnings and recovery: each run's record, and the tables from those."""

from statistics import fmean, median

import numpy as np

from bench.study.answers import Arms, column
from bench.study.plan import Run
from bench.study.records import POOLED, Record
from bench.study.stats import mean, share, table
from fastragen.cli.report import runs
from fastragen.collapse.alarm import FIRST_TURN
from fastragen.collapse.diagnosis import Watch

HEALTHY = "top_p"
_MEAN_OF, _STAYS, _START = 5, 10, 15  # steps


def first_warning(logged: runs.Run, or_risk: bool = False) -> int | None:
    watch = Watch(logged.config.collapse.window)
    for row in logged.rows:
        watch.alarm.add(row)
        watch.health.add(row)
        if watch.harm(logged.config) or (or_risk and watch.risk(logged.config)):
            return row["step"]
    return None


def record_of(run: Run) -> Record:
    logged = runs.read_run(run.folder, run.arm)
    return {
        "seed": run.seed,
        "final_success": logged.series("val/success")[1][-1],
        "final_mi": fmean(logged.series(f"{FIRST_TURN}/mi_seq_estimate")[1][-POOLED:]),
        "notice_step": first_warning(logged, or_risk=True),
        "warning_step": first_warning(logged),
        "alarm_step": next((row["step"] for row in logged.rows if row.get("alarm/collapsed")), None),
        "recoveries": [
            {key: getattr(own, key) for key in ("step", "back_to", "kind", "changes")} for own in logged.recoveries
        ],
        "steps_played": logged.rows[-1]["step"] + sum(own.step - own.back_to for own in logged.recoveries),
        "success": logged.series("train/success")[1],
    }


def tenth_lost(success: list[float], healthy: list[float]) -> int | None:
    """The step from which a short mean of training success stays under 90% of the healthy run's at its start."""
    means = np.array([fmean(success[max(0, end - _MEAN_OF) : end]) for end in range(1, len(success) + 1)])
    is_low = means < 0.9 * fmean(healthy[:_START])
    return next((step + 1 for step in range(len(means) - _STAYS + 1) if is_low[step : step + _STAYS].all()), None)


def tables(arms: Arms) -> list[str]:
    return [outcomes(arms), warnings(arms)]


def outcomes(arms: Arms) -> str:
    rows = [
        (
            f"`{arm}`",
            mean(column(records, "final_success")),
            ""
            if arm == HEALTHY
            else mean(column(records, "final_success") - column(arms[HEALTHY], "final_success"), "+.2f"),
            mean(column(records, "final_mi")),
            f"{fmean(len(record['recoveries']) for record in records):.1f}",
            f"{column(records, 'steps_played').mean():.0f}",
        )
        for arm, records in arms.items()
    ]
    return table(("Arm", "Validation success", f"Minus `{HEALTHY}`", "MI", "Recoveries", "Steps played"), rows)


def warnings(arms: Arms) -> str:
    rows = []
    for arm, records in arms.items():
        if arm.endswith("_recover"):
            continue
        lost = [tenth_lost(own["success"], plain["success"]) for own, plain in zip(records, arms[HEALTHY], strict=True)]
        cells = []
        for key in ("notice_step", "warning_step", "alarm_step"):
            steps = [record[key] for record in records]
            delays = [step - at for step, at in zip(steps, lost, strict=True) if step and at]
            in_time = sum(bool(step) and step < (at or np.inf) for step, at in zip(steps, lost, strict=True))
            cells += [
                share(list(map(bool, steps))),
                in_time,
                f"{median(delays):+g}".replace("-", "−") if delays else "",
            ]
        rows.append((f"`{arm}`", sum(map(bool, lost)), *cells))
    signs = "At risk, or warned", "Warned", "MI alarm"
    return table(
        ("Arm", "Lost a tenth", *(own for sign in signs for own in (sign, "Before that", "Median delay"))), rows
    )
