"""The part of the study on stale batches. As a program, it is `fastragen` with each batch as early as is allowed.

Sokoban has no slow episodes, so none would start early by itself. This is the worst case, and it is repeatable.
"""

import runpy
from statistics import fmean

from bench.study import learning
from bench.study.answers import Arms, column
from bench.study.plan import Run
from bench.study.records import Record
from bench.study.recovery import first_warning
from bench.study.stats import mean, table
from fastragen.cli.report.runs import read_run
from fastragen.rollout.lookahead import LookaheadSource

ON_POLICY = "s0"
_MEANS = {
    "staleness": "rollout/staleness",
    "corrected_tokens": "train/corrected_tokens",
    "mixed_groups": "rollout/mixed_groups",
    "zero_variance_groups": "rollout/zero_variance_groups",
}


def record_of(run: Run) -> Record:
    logged, record = read_run(run.folder, run.arm), learning.record_of(run)
    kept = {key: record[key] for key in ("seed", "final_success", "final_mi", "step", "success")}
    kept["warning_step"] = first_warning(logged)
    return kept | {name: fmean(logged.series(key)[1] or [0]) for name, key in _MEANS.items()}


def outcomes(arms: Arms) -> str:
    plain = column(arms[ON_POLICY], "final_success")
    rows = [
        (
            f"`{arm}`",
            mean(final := column(records, "final_success"), ".3f"),
            "" if arm == ON_POLICY else mean(final - plain, "+.3f"),
            f"{column(records, 'final_mi').mean():.2f}",
            f"{column(records, 'staleness').mean():.1f}",
            f"{column(records, 'corrected_tokens').mean():.1%}",
            f"{column(records, 'zero_variance_groups').mean():.1f}",
        )
        for arm, records in arms.items()
    ]
    header = (
        "Final success",
        f"Minus `{ON_POLICY}`",
        "Final MI",
        "Staleness",
        "Tokens corrected",
        "Groups without variance",
    )
    return table(("Arm", *header), rows)


if __name__ == "__main__":
    LookaheadSource._lead = lambda source: source.config.rollout.staleness
    runpy.run_module("fastragen", run_name="__main__")
