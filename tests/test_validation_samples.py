"""`eval.samples`: pass@k in a run's validation."""

import json
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest

import fastragen
from fastragen.cli.program import main
from fastragen.collapse.health import Health
from fastragen.errors import UserError
from tests.support.helpers import read_lines
from tests.support.jobs import run
from tests.support.training import train

LOTTERY = {"name": "tests.support.synthetic:Lottery"}
SAMPLED = {"every": 1, "samples": 3, "temperature": 1}


def validation(row):
    return {key: value for key, value in row.items() if key.startswith("val/")}


def test_a_run_logs_prints_and_plots_pass_at_k_and_eval_repeats_it(make_config, capsys):
    mixture = {"name": "mixture", "tasks": {"a": LOTTERY, "b": LOTTERY | {"prompt_words": 1}}}
    config = make_config(env=mixture, eval=SAMPLED, train={"steps": 1})
    last, folder = train(config)[-1], Path(config.output_dir)
    assert f"pass@3 {last['val/pass@3']:.0%}" in capsys.readouterr().out
    saved = read_lines(folder / "rollouts/val_000001.jsonl")
    assert (last["val/episodes"], last["val/tasks"], last["val/a/tasks"]) == (12, 4, 2)
    for prefix, groups in (("val", range(4)), ("val/a", (0, 2)), ("val/b", (1, 3))):
        outcomes = [[episode["success"] for episode in saved if episode["group"] == group] for group in groups]
        for k in (1, 2, 3):
            expected = fmean(any(some) for own in outcomes for some in combinations(own, k))
            assert last[f"{prefix}/pass@{k}"] == pytest.approx(expected)
    assert last["val/success"] < last["val/pass@3"]

    assert main(["report", str(folder)]) == 0
    assert "pass@3" in (folder / "report.html").read_text()
    capsys.readouterr()
    assert main(["eval", str(folder / "config.yaml"), f"model.name={folder}/model", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["samples"], summary["pass@3"]) == (3, last["val/pass@3"])
    assert validation(summary) == validation(last)


@pytest.mark.slow
def test_samples_leave_training_as_it_is_and_may_change_on_resuming(make_config, tmp_path):
    plain = train(make_config(eval={"every": 1}, output_dir=str(tmp_path / "plain")))
    train(make_config(eval={"every": 1}, train={"steps": 1}))
    resumed = train(make_config(eval=SAMPLED), resume=True)
    assert ["val/pass@3" in row for row in resumed] == [False, False, True]
    assert resumed[2]["train/loss"] == plain[2]["train/loss"]


@pytest.mark.slow
def test_a_warm_start_logs_pass_at_k(make_config):
    rows = fastragen.sft(make_config(env={"name": "navigate"}, eval=SAMPLED, train={"steps": 1})).metrics
    assert [(row["val/episodes"], row["val/pass@1"]) for row in rows] == [
        (12, pytest.approx(row["val/success"])) for row in rows
    ]


@pytest.mark.slow
def test_ranks_that_split_a_tasks_samples_log_the_same(make_config, tmp_path):
    changes = {"eval": SAMPLED | {"episodes": 3}, "train": {"steps": 1}}
    alone = train(make_config(**changes, output_dir=str(tmp_path / "alone")))
    run(make_config(**changes), ranks=2)
    assert validation(read_lines(tmp_path / "run/metrics.jsonl")[0]) == pytest.approx(validation(alone[0]))


def test_greedy_samples_are_refused_and_an_argument_overrules_the_config(make_config):
    with pytest.raises(ValueError, match="would all be the same"):
        make_config(eval={"samples": 2, "temperature": 0})
    with pytest.raises(UserError, match="must be above 0"):
        fastragen.evaluate(make_config(eval={"temperature": 0}), samples=2)
    summary = fastragen.evaluate(make_config(eval=SAMPLED), samples=1)
    assert (summary["samples"], summary["val/episodes"]) == (1, 4)


def test_more_samples_of_few_tasks_do_not_make_a_fall_significant():
    rows = [{"step": step, "val/success": rate, "val/episodes": 256} for step, rate in enumerate([0.75, 0.25])]
    assert Health(rows).success_fall() is not None
    assert Health(row | {"val/tasks": 4} for row in rows).success_fall() is None
