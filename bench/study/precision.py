"""The part of the study that compares bf16 with fp32, on the quickstart's task and a smaller model."""

import random
from itertools import product
from statistics import fmean
from typing import Any

from bench.study.answers import Arms, column
from bench.study.plan import Run
from bench.study.records import POOLED, Record
from bench.study.stats import mean, table
from fastragen.cli.report.runs import read_run
from fastragen.envs.grids import MOVES, NOT_A_MOVE
from fastragen.envs.navigate import INSTRUCTION, Navigate
from fastragen.rollout.formats.tags import ANSWER, END_ANSWER, END_THINK, THINK, system_prompt

PHRASES = [
    *(system_prompt(INSTRUCTION, 1), f"{NOT_A_MOVE} ", THINK, END_THINK + ANSWER, END_ANSWER),
    *("You are at ", *map("".join, product("ABCDEF", "123456")), ". Goal: ", " and ", "here", "Go ", ".", *MOVES),
]


class Aimless(Navigate):
    """Its expert walks at random."""

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._rng = random.Random(seed)
        return super().reset(seed=seed, options=options)

    def expert(self) -> tuple[str, list[str]]:
        way = self._rng.choice(list(MOVES))
        return f"Go {way}.", [way]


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
