"""The study's instruments, against cases whose answer is known, and its page against its results."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from bench.study import alarms, answers, learning, plan, precision, recovery, runner, stale, stats
from bench.study.__main__ import Study, main
from bench.study.lake import accuracy, grounding, script
from bench.study.warm_start import warm_start
from fastragen.config.loading import dump_config, load_config
from fastragen.envs.frozen_lake import FrozenLake
from fastragen.errors import RunError, UserError
from fastragen.rollout.formats.tags import parse_actions
from tests.support.helpers import ROOT, read_lines


def results(name):
    return json.loads((ROOT / f"bench/results/{name}.json").read_text())


def test_the_script_crosses_every_lake():
    lake = FrozenLake(success_rate=1, view="grid")
    for seed in range(100):
        moves = parse_actions(script(lake.reset(seed=seed)[0], random.Random(seed)), 16)
        assert [lake.step(move)[1:3] for move in moves] == [(0, False)] * (len(moves) - 1) + [(1, True)]


def test_grounding_needs_the_reasonings_own_lake():
    boards = ["PO_\n___\n__G", "G__\n_O_\n__P"]
    true = [script(board, random.Random(0)) for board in boards]
    assert " A1," in true[0] and " B1," in true[0]
    assert grounding(boards, true) == accuracy(boards, true) == 1
    assert grounding(boards, true[::-1]) == -1
    assert accuracy(boards, ["Here is A1", "Here is C3, mind B2 B3"]) == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert grounding(boards, ["Here is A1, mind B1 B2"] * 2) == 0
    assert grounding(boards, [f"</think>{reply}" for reply in true]) == 0


@pytest.mark.slow
def test_intervals():
    assert stats.mean([1, 2, 3, 4, 5]) == "3.00 [1.04, 4.96]"  # t = 2.776, and the error is 0.7071
    assert stats.share([True] * 8 + [False] * 2) == "8 of 10 [49%, 94%]"
    grid = np.random.default_rng(0).normal(size=(8, 6))
    assert stats.rank_correlation(grid, -np.exp(grid)) == "−1.00 [−1.00, −1.00]"
    # Copies of a seed's run are no new evidence, so the interval does not narrow.
    first, second = grid[:, :1], grid[:, 1:2]
    assert stats.rank_correlation(first.repeat(6, 1), second.repeat(6, 1)) == stats.rank_correlation(first, second)


@pytest.mark.slow
def test_each_draw_of_seeds_takes_off_its_own_means():
    arms, seeds = np.array([0, 10]), np.arange(8.0)[:, None]
    assert stats.rank_correlation(arms + seeds, arms - seeds).startswith("+")
    assert stats.rank_correlation(arms + seeds, arms - seeds, within_arms=True) == "−1.00 [−1.00, −1.00]"
    # One seed fails in one arm. A third of the draws lack it, and in them nothing is left but noise.
    first, second = np.random.default_rng(0).normal(size=(2, 8, 2))
    first[0, 0] = second[0, 0] = -1000
    assert "[−" in stats.rank_correlation(first, second, within_arms=True)


@pytest.mark.parametrize(
    ("curve", "step"),
    [
        ([1, 1, 1, 1, 0.4, 1], np.inf),
        ([1, 1, 1, 0.6, 0.6, 0.6], np.inf),
        ([1, 1, 1, 0, 0, 1], 25),
    ],
)
def test_a_fall_is_judged_by_a_moving_mean(curve, step):
    assert alarms.has_collapsed({"curves": {"grounding": curve}}) == (step < np.inf)
    assert stats.first_fall(range(5, 35, 5), curve, 0.5) == step


def test_the_slope_is_the_power_of_the_variance():
    variances = np.array([[0, 0.01, 0.09, 0.25]])
    record = {"reward_variance": variances, "task": variances**0.5, "entropy": 2 + 0 * variances, "kl": variances}
    rows = answers.gradient_slopes([record] * 2).splitlines()[2:]
    assert [float(row.split(" | ")[-1].split()[0].replace("−", "-")) for row in rows] == [0.5, 0, 1]


def cells_by_arm(text):
    """Return (arm, column, value) for each cell of the tables whose rows are arms."""
    cells = set()
    for table in re.findall(r"^\| Arm \|.*(?:\n\|.*)+", text, re.M):
        header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
        cells |= {(row[0], *cell) for row in rows for cell in zip(header, row, strict=False)}
    return cells


@pytest.mark.slow
def test_the_pages_tables_and_intervals_are_among_those_that_the_study_prints():
    page = (ROOT / "docs/study.md").read_text()
    tables = [
        *answers.of_study(results("collapse_study")),
        *answers.of_quickstart(results("quickstart_study")),
        *learning.tables(results("learning_study")["arms"]),
        precision.outcomes(results("precision_study")["arms"]),
        alarms.sweep_table(results("alarm_tuning")["settings"]),
        *(stale.outcomes(results(f"{name}_study")["arms"]) for name in ("staleness", "corrections")),
        *recovery.tables(results("recovery_study")["arms"]),
    ]
    printed = "\n\n".join(tables)
    intervals = re.findall(r"[+−]?[\d.]+ \[[+−\d., ]+\]", " ".join(page.split()))
    assert intervals and cells_by_arm(page)
    assert [interval for interval in intervals if f"| {interval} |" not in printed] == []
    assert cells_by_arm(page) - cells_by_arm(printed) == set()


@pytest.mark.parametrize("trial", ["collapse_study", "collapse_study_avx512"])
def test_every_planned_run_is_reported_and_none_was_tuned_on(trial):
    seeds = {arm: [record["seed"] for record in records] for arm, records in results(trial)["arms"].items()}
    assert seeds == {arm: list(plan.REPORTED_SEEDS) for arm in plan.ARMS}
    assert not set(plan.REPORTED_SEEDS) & set(plan.TUNING_SEEDS)


def test_every_learning_run_is_reported_with_a_step_for_each_batch():
    for records in results("learning_study")["arms"].values():
        assert [record["seed"] for record in records] == list(plan.LEARNING.seeds)
        assert all(0.99 * record["step"][-1] <= record["updates"] <= record["step"][-1] for record in records)


@pytest.mark.parametrize(("target", "cost"), [(0.5, 15), (0.6, 20), (0.65, 37.5), (0.8, np.inf)])
def test_the_cost_to_reach_a_success_is_read_off_the_curve(target, cost):
    spent, success = np.array([0, 10, 20, 30, 40]), np.array([0.2, 0.4, 0.6, 0.5, 0.7])
    assert learning.cost_to_reach(target, spent, success) == pytest.approx(cost)


def test_a_rerun_leaves_the_committed_results_alone(tmp_path, monkeypatch):
    outputs = []
    monkeypatch.setattr(Study, "learning", lambda study: outputs.append(study.output) or [])
    monkeypatch.setattr("torch.set_num_threads", id)
    for flags in ([], ["--record"]):
        monkeypatch.setattr("sys.argv", ["study", "learning", f"--runs={tmp_path}", *flags])
        main()
    assert outputs == [tmp_path, ROOT]


@pytest.mark.exhaustive
def test_the_learning_part_is_rehearsed(tmp_path, monkeypatch):
    small = "train.steps=2 rollout.prompts=2 rollout.group_size=6 eval.episodes=8 eval.every=1"
    experiment = replace(plan.LEARNING, arms={"screened": plan.LEARNING.arms["screened"]}, seeds=range(1), shared=small)
    monkeypatch.setattr(plan, "LEARNING", experiment)
    monkeypatch.setattr(plan, "SOKOBAN_SFT", f"{plan.SOKOBAN_SFT} train.steps=20")
    monkeypatch.setattr(learning, "tables", lambda arms: arms["screened"])  # they compare several arms and seeds
    monkeypatch.setattr("bench.study.__main__.plot_learning", lambda *_: None)
    (record,) = Study(tmp_path, tmp_path, 1).learning()
    rows = read_lines(tmp_path / "learning/screened-0/metrics.jsonl")
    assert record["tokens"] == [
        0,
        rows[1]["tokens/rollout_sampled"],
        sum(row["tokens/rollout_sampled"] for row in rows[1:]),
    ]


def test_finished_runs_may_be_moved(tmp_path, capsys):
    run, moved = (plan.FILTERS.runs(tmp_path / name)[0] for name in "ab")
    (moved.folder / "model").mkdir(parents=True)
    (moved.folder / "config.yaml").write_text(dump_config(load_config(run.config, run.overrides)))
    runner.train_all([moved], 1)
    assert "0 of 1 runs are left" in capsys.readouterr().out


def test_a_run_of_another_setting_is_refused(tmp_path):
    run = plan.FILTERS.runs(tmp_path)[0]
    run.folder.mkdir(parents=True)
    (run.folder / "config.yaml").write_text(dump_config(load_config(run.config, [*run.overrides, "train.lr=0.1"])))
    with pytest.raises(UserError, match="other settings"):
        runner.train_all([run], 1)


@pytest.mark.slow
def test_a_failed_run_names_its_log(tmp_path):
    with pytest.raises(RunError, match=r"status 2\. See .*none-100\.log"):
        runner.train_all(plan.FILTERS.runs(tmp_path)[:1], 1)
    assert "warm_start" in (tmp_path / "filters/none-100.log").read_text()


@pytest.mark.exhaustive
def test_a_small_study_from_start_to_end_and_again(tmp_path, monkeypatch, capsys):
    small = "train.steps=20 rollout.prompts=6 eval.episodes=64"
    arms = {arm: plan.ARMS[arm] for arm in ("none", "top_p")}
    monkeypatch.setattr(plan, "FILTERS", replace(plan.FILTERS, arms=arms, seeds=range(2), shared=small))
    shared = f"{plan.GRADIENTS.shared} train.steps=5"
    monkeypatch.setattr(plan, "GRADIENTS", replace(plan.GRADIENTS, seeds=range(2), shared=shared))
    warm_start(load_config(plan.SETTING), tmp_path / plan.MODEL, steps=150)
    study = Study(tmp_path, tmp_path, 2)
    tables = study.collapse()
    record = json.loads((tmp_path / "bench/results/collapse_study.json").read_text())["arms"]["top_p"][1]
    rows = read_lines(tmp_path / "filters/top_p-1/metrics.jsonl")
    for name, key in (
        ("final_mi", "collapse_first_turn_sample/mi_seq_estimate"),
        ("final_mi_zscore_paper", "collapse_trajectory_sample/mi_zscore"),
    ):
        assert record[name] == pytest.approx(np.mean([row[key] for row in rows[10::5]]), rel=1e-4)
    assert record["final_success"] == pytest.approx(rows[20]["val/success"], rel=1e-4)
    assert all((tmp_path / name).stat().st_size for name in ("docs/study_curves.png", "filters.html"))
    assert study.collapse() == tables
    assert "0 of 6 runs are left" in capsys.readouterr().out
