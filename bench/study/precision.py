"""The part of the study that compares bf16 with fp32: each run's record, and the table from those."""

from statistics import fmean

from bench.study.answers import Arms, column
from bench.study.plan import Run
from bench.study.records import POOLED, Record
from bench.study.stats import mean, table
from fastragen.commands.report.runs import read_run


def record_of(run: Run) -> Record:
    logged = read_run(run.folder, run.arm)
    steps, success = logged.series("val/success")
    return {
        "seed": run.seed,
        "first_success": success[0],
        "final_success": fmean(success[-POOLED:]),
        "training_success": fmean(logged.series("train/success")[1]),
        "logprob_gap": fmean(logged.series("rollout/logprob_gap")[1]),
        "step": steps,
        "success": success,
    }


def outcomes(arms: Arms) -> str:
    keys = "first_success", "final_success", "training_success"
    rows = [
        (
            f"`{arm}`",
            *(mean(column(records, key), ".3f") for key in keys),
            f"{column(records, 'logprob_gap').mean():.0e}",
        )
        for arm, records in arms.items()
    ]
    paired = (mean(column(arms["bfloat16"], key) - column(arms["float32"], key), "+.3f") for key in keys)
    header = "Arm", "Success at the start", "Final success", "Success over all training", "Log-prob gap"
    return table(header, [*rows, ("The difference, paired by seed", *paired, "")])
