"""Resuming with other settings."""

import json
import re
import shutil
from html import unescape
from pathlib import Path

import pytest

from fastragen.cli.program import main
from fastragen.collapse.alarm import Alarm
from fastragen.collapse.meter import Meter
from fastragen.config.loading import build_config, load_config
from fastragen.errors import UserError
from fastragen.run.folder import read_ending
from fastragen.run.progress import Progress
from fastragen.run.resuming import changed_settings, check_settings, read_stretches, record_stretch
from fastragen.run.stopping import EarlyStopping
from tests.support.helpers import read_lines
from tests.support.monitoring import reading
from tests.support.training import train

NAMED = {"right": "a.py:right", "short": {"function": "a.py:short", "weight": 0.1}}


def config_with(env):
    return build_config({"model": {"name": "m"}, "env": {"name": "a.py:Task"} | env})


def changes_between(old, new, tmp_path):
    changes = changed_settings(config_with(old), config_with(new))
    check_settings(changes, tmp_path)
    return changes


def mixture(task):
    return {"name": "mixture", "tasks": {"one": task, "two": None}}


def judge(**kwargs):
    return {"reward": [{"function": "a.py:judge", "kwargs": kwargs}]}


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ({"reward": NAMED}, {"reward": NAMED | {"short": "a.py:short"}}, "env.reward.short.weight"),
        ({"reward": "a.py:f"}, {"reward": {"function": "a.py:f", "weight": 2}}, "env.reward.weight"),
        (
            mixture({"reward": ["a.py:f", "a.py:g"]}),
            mixture({"reward": ["a.py:f", {"function": "a.py:g", "weight": 0}]}),
            "env.tasks.one.reward.1.weight",
        ),
        ({"limit_reward": -1}, {}, "env.limit_reward"),
        (judge(base_url="http://a"), judge(base_url="http://b"), "env.reward.kwargs.base_url"),
    ],
)
def test_a_harmless_change_to_a_task_is_allowed(old, new, key, tmp_path):
    assert list(changes_between(old, new, tmp_path)) == [key]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (judge(api_key="old"), judge(api_key="new")),
        (judge(api_key="old"), judge(api_key="${KEY}")),
        (judge(api_key="old"), judge()),
        (judge(api_key=None), judge(api_key="new")),
        (judge(credentials={"user": "a"}), judge(credentials={"user": "b", "pin": "c"})),
        ({"command": "run --api-key old -n 1"}, {"command": 'run --api-key "$KEY" -n 1'}),
        ({"command": "KEY=old run"}, {"command": "run"}),
        ({"command": ["run", "--key", "old", "x"]}, {"command": ["run", "--key=new", "x"]}),
        ({"database": "db://me:old@host"}, {"database": "db://me:new@host"}),
        ({"reward": "a.py:f"}, {"reward": {"function": "a.py:f", "weight": 1, "kwargs": {}}}),
    ],
)
def test_another_secret_or_spelling_is_no_change(old, new, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "new")
    assert changes_between(old, new, tmp_path) == {}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"reward": "a.py:f"}, {"reward": "a.py:g"}, "function was 'a.py:f'"),
        ({"reward": NAMED}, {"reward": dict(reversed(NAMED.items()))}, "right.is_first was True"),
        (judge(model="a", api_key="x"), judge(model="b", api_key="y"), "model was 'a'"),
        ({"answer_key": "solution"}, {"answer_key": "answer"}, "answer_key was 'solution'"),
        (judge(weight=1), judge(weight=2), "kwargs.weight was 1"),
        ({"key": 0}, {"key": 1}, "key was 0"),
        ({"size": 4}, {"size": "${SIZE}"}, "size was 4"),
        ({"command": "run -k abc"}, {"command": "walk -k abc"}, r"^env\.command is not the one in \S+, and cannot"),
        (mixture({}) | {"weights": {"one": 1}}, mixture({}) | {"weights": {"one": 2}}, "weights.one was 1"),
    ],
)
def test_another_task_is_refused(old, new, message, tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "5")
    with pytest.raises(UserError, match=message):
        changes_between(old, new, tmp_path)


def test_each_stretch_keeps_its_settings(tmp_path):
    def start(step, *overrides):
        earlier = read_stretches(tmp_path) if any(tmp_path.iterdir()) else []
        revisions = record_stretch(tmp_path, earlier, load_config("quickstart", overrides), step)
        return {own.first_step: own.config.train.lr for own in read_stretches(tmp_path)}, revisions.remedied_after

    assert start(0, "train.lr=9") == ({0: 9}, 0)
    assert start(0, "train.lr=1") == start(2, "train.lr=1", "output_dir=moved") == ({0: 1}, 0)
    assert start(2, "train.lr=2") == start(2, "train.lr=2") == start(3, "train.lr=2") == ({0: 1, 3: 2}, 2)
    assert start(4, "train.lr=2", "checkpoint.keep=9", "rollout.drafts=4") == ({0: 1, 3: 2, 5: 2}, 2)
    assert start(3, "train.lr=3") == ({0: 1, 3: 2, 4: 3}, 3)  # from an earlier checkpoint
    assert start(2, "train.lr=1") == ({0: 1}, 0)
    superseded = read_lines(tmp_path / "settings.superseded.jsonl")
    assert [(row["first_step"], row["config"]["train"]["lr"]) for row in superseded] == [(0, 9), (5, 2), (3, 2), (4, 3)]


def test_after_a_remedy_the_rules_wait_for_measurements_of_their_own():
    rows = [{"step": step} | reading(0.9 if step < 4 else 0) for step in range(1, 11)]
    stops = [bool(Alarm(3, rows[:end]).reason_to_stop(remedied_after=6)) for end in range(6, 11)]
    assert Alarm(3, rows[:6]).reason_to_stop() and stops == [False, False, False, True, True]
    for key, values in {"rollout/reward_variance": [1] * 10 + [0.01] * 20, "val/success": [0] * 30}.items():
        rows = [{"step": step, key: value, "train/success": 0} for step, value in enumerate(values, 1)]
        ends = [end for end in range(15, 31) if EarlyStopping("paper", rows[:end], remedied_after=15).reason_to_stop()]
        assert EarlyStopping("paper", rows[:15]).reason_to_stop() and ends[0] == 20


def test_rewards_under_other_weights_do_not_decide_the_best_step():
    rows = [{"step": 1, "val/reward": 9}, {"step": 2, "val/reward": 2}, {"step": 3, "val/reward": 1}]
    rows = [row | {"val/success": 0.5} | ({"reward_changes": 1} if row["step"] > 1 else {}) for row in rows]
    assert Progress(history=rows).best_step == 2


@pytest.mark.slow
def test_a_run_that_the_alarm_stopped_trains_with_a_remedy_and_not_without(make_config, monkeypatch):
    def resumed(**changes):
        settings = {"collapse": {"every": 1, "window": 2, "alarm": "stop"}, "train": {"steps": 20}}
        config = make_config(**settings | changes)
        return len(train(config, resume=True)), read_ending(Path(config.output_dir))["reason"].partition(":")[0]

    signals = iter([0.9, 0.9, *[0] * 6, *[0.9] * 9])
    monkeypatch.setattr(Meter, "measure", lambda *_: (reading(next(signals)), {}))
    stopped = "Stopped by the collapse alarm"
    assert resumed() == resumed() == resumed(checkpoint={"keep": 3}) == (4, stopped)
    assert resumed(algorithm={"entropy_coef": 0}) == resumed(algorithm={"entropy_coef": 0}) == (6, stopped)
    assert resumed(algorithm={"entropy_coef": 0}, train={"steps": 21}) == (8, stopped)
    assert resumed(train={"steps": 11}) == (11, "Done")


def by_position(completions, **_):
    return list(range(len(completions)))


@pytest.mark.slow
def test_another_weight_applies_and_the_report_marks_it(make_config, tmp_path, caplog):
    def table(name):
        rows = re.findall(r"<tr><td>.*", page.partition(f'id="{name}"')[2].partition("</table>")[0])
        return [re.findall(r"<td>(.*?)</td>", unescape(row)) for row in rows]

    def typical_variances(step):
        progress = json.loads((run / f"checkpoints/step_{step:06d}/progress.json").read_text())
        return progress["screening"]["tasks"][""]["recent"]

    run = tmp_path / "run"
    env = {"reward": {"place": "tests.run.test_resuming:by_position"}}
    train(make_config(env=env, filter={"screen": True, "pilots": 2}))
    shutil.copytree(run, tmp_path / "before")
    (tmp_path / "before/settings.jsonl").unlink()  # as earlier releases left a run
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("  steps: 2", "  steps: 3"))
    assert main(["train", str(config), "--resume", "env.reward.place.weight=100", "filter.value=0.5"]) == 0
    assert main(["train", str(config), "--resume"]) == 0
    assert caplog.text.count("env.reward.place.weight changes from 1.0 to 100.0.") == 1
    rows = read_lines(run / "metrics.jsonl")
    assert [(row["train/reward"] > 20, row.get("reward_changes")) for row in rows] == [(0, None), (0, None), (1, 1)]
    assert max(typical_variances(2)) < 10 < 1000 < min(typical_variances(3))

    assert main(["report", str(run), str(tmp_path / "before"), "-o", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert table("changes") == [
        ["run", "3", "env.reward.place.weight", "1.0", "100.0"],
        ["run", "3", "filter.value", "0.9", "0.5"],
        ["run", "3", "train.steps", "2", "3"],
    ]
    assert ["filter.value", "0.9; from step 3: 0.5", "0.9"] in table("differences")
    assert "<td>top_p 0.9; from step 3: top_p 0.5</td>" in page
    figure = json.loads(unescape(re.search(r'data-figure="(.*?)"', page)[1]))
    assert [shape["x0"] for shape in figure["layout"]["shapes"]] == [2.5]

    config.write_text(config.read_text().replace("seed: 0", "seed: 1"))
    assert main(["train", str(config), "--resume"]) == 2
