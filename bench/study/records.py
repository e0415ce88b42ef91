"""From a run's folder to its record in the results."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.study.lake import accuracy, grounding
from bench.study.plan import Run
from fastragen import collapse_metrics
from fastragen.cli.report import runs
from fastragen.collapse import alarm
from fastragen.collapse.alarm import FIRST_TURN, TRAJECTORY
from fastragen.data.files import read_rows
from fastragen.rollout.formats.tags import END_THINK

Record = dict[str, Any]

POOLED = 3  # measurements in an early, a final or a moving mean
_MI, _ENTROPY = f"{FIRST_TURN}/mi_seq_estimate", f"{FIRST_TURN}/conditional_entropy_est"


def of_lake(run: Run) -> Record:
    logged = runs.read_run(run.folder, run.arm)
    # Step 1 is measured too, but its rollouts are not saved.
    steps, mi, entropy = (values[1:] for values in (*logged.series(_MI), logged.series(_ENTROPY)[1]))
    success, trained = logged.series("val/success")[1], logged.series("train/success")[1]
    (states,) = alarm.states(logged.rows, logged.config.collapse.window).values()
    batches = [_first_turns(run.folder, step) for step in steps]
    return {
        "seed": run.seed,
        "final_success": success[-1],
        "final_mi": fmean(mi[-POOLED:]),
        "final_entropy": fmean(entropy[-POOLED:]),
        "final_accuracy": fmean(accuracy(*batch) for batch in batches[-POOLED:]),
        "early_accuracy": fmean(accuracy(*batch) for batch in batches[:POOLED]),
        "early_success": success[0],
        "early_mi": fmean(mi[:POOLED]),
        "early_entropy": fmean(entropy[:POOLED]),
        **_by_convention(run.folder, steps[-POOLED:]),
        "groups_kept": fmean(logged.series("rollout/groups_kept")[1]),
        "alarm_step": next((state.step for state in states if state.collapsed), None),
        "final_regime": states[-1].regime,
        "curves": {
            "step": steps,
            "mi": mi,
            "entropy": entropy,
            "success": [fmean(trained[start:end]) for start, end in pairwise([0, *steps])],
            "grounding": [grounding(*batch) for batch in batches],
        },
    }


def of_gradients(run: Run) -> Record:
    """[measurements, buckets] for each figure. Step 1 is left out: there the policy is still its reference."""
    logged = runs.read_run(run.folder, run.arm)
    rows = [row for row in logged.rows if "gradients/1/task" in row and row["step"] > 1]
    buckets = range(1, logged.config.gradients.buckets + 1)
    return {"seed": run.seed} | {
        name: [[row[f"gradients/{bucket}/{name}"] for bucket in buckets] for row in rows]
        for name in ("reward_variance", "task", "entropy", "kl")
    }


def of_quickstart(run: Run) -> Record:
    logged = runs.read_run(run.folder, run.arm)
    success, record = logged.series("val/success")[1], Record(seed=run.seed)
    for time, index in (("early", 0), ("final", -1)):
        step, mi, entropy = (values[index] for values in (*logged.series(_MI), logged.series(_ENTROPY)[1]))
        observations, replies = _first_turns(run.folder, step)
        said = [(seen, reply.partition(END_THINK)[0]) for seen, reply in zip(observations, replies, strict=True)]
        record |= {
            f"{time}_success": success[index],
            f"{time}_mi": mi,
            f"{time}_entropy": entropy,
            f"{time}_commonest_share": max(Counter(text for _, text in said).values()) / len(said),
            f"{time}_reasonings": said[:: logged.config.rollout.group_size],
        }
    return record | {"groups_kept": fmean(logged.series("rollout/groups_kept")[1])}


def _first_turns(folder: Path, step: int) -> tuple[list[str], list[str]]:
    turns = [row.cells["turns"][0] for row in read_rows(folder / f"rollouts/train_{step:06d}.jsonl")]
    return [turn["observation"] for turn in turns], [turn["reply"] for turn in turns]


def _by_convention(folder: Path, steps: list[int]) -> Record:
    """A run logs one convention, and its saved matrices give the other."""

    def mean(scope: str, convention: str, key: str) -> float:
        matrices = [row.cells for step in steps for row in read_rows(folder / f"mi/{scope}_{step:06d}.json")]
        return fmean(
            collapse_metrics(m["scores"], m["source"], m["lengths"], m["prompt_ids"], convention)[key] for m in matrices
        )

    return {
        f"final_{name}_{convention}": mean(scope, convention, key)
        for name, scope, key in (("token_mi", FIRST_TURN, "mi_estimate"), ("mi_zscore", TRAJECTORY, "mi_zscore"))
        for convention in ("paper", "ragen")
    }
