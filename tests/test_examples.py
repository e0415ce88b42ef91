"""The examples, and the README's task, as their pages say to run them but with a tiny model."""

import re
import runpy

import pytest

from examples.distillation import run as distillation
from fastragen import check_env
from fastragen.cli.program import main
from tests.support.helpers import ROOT, read_lines
from tests.support.vision import vision_folder

CONFIGS = re.findall(r"`fastragen train (\S+)`", (ROOT / "examples/README.md").read_text())


@pytest.fixture
def train_briefly(tiny_model, tmp_path):
    def train(*arguments, model=tiny_model):
        small = [f"model.name={model}", "train.steps=1", "rollout.prompts=2", "filter.strategy=none"]
        assert main(["train", *arguments, *small, "eval.episodes=4", f"output_dir={tmp_path / 'run'}"]) == 0
        row = read_lines(tmp_path / "run/metrics.jsonl")[-1]
        assert (row["train/episodes"], row["train/failed_episodes"], row["train/updates"]) == (16, 0, 1)

    return train


def test_every_config_is_listed():
    assert sorted(CONFIGS) == sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("examples/*/config.yaml"))


@pytest.mark.parametrize("config", CONFIGS)
def test_a_config_trains(config, train_briefly, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(ROOT)
    if "ball" in config:
        train_briefly(config, "rollout.group_size=8", model=vision_folder(tmp_path_factory, "idefics3"))
    else:
        train_briefly(config)


def test_the_ball_is_a_sound_task_whose_control_shows_nothing():
    name = f"{ROOT}/examples/ball/task.py"
    check_env(f"{name}:Ball", actions=["red", "blue"])
    ball = runpy.run_path(name)["Ball"]

    def pictures(split, **options):
        return {ball(**options).reset(seed=seed, options={"split": split})[0][0].tobytes() for seed in range(48)}

    assert pictures("train").isdisjoint(pictures("val"))
    assert len(pictures("train", blank=True) | pictures("val", blank=True)) == 1


def test_the_thermostat_is_a_sound_task_that_can_be_solved():
    task = runpy.run_path(str(ROOT / "examples/thermostat/task.py"))["Thermostat"](farthest=1)
    task.reset(seed=0, options={"split": "train"})
    assert task.step("up" if task.temperature < task.wanted else "down")[1:3] == (1.0, True)
    check_env(f"{ROOT}/examples/thermostat/task.py:Thermostat", actions=["up", "down"])


def test_the_capitals_reward():
    reward = runpy.run_path(str(ROOT / "examples/capitals/reward.py"))["reward"]
    assert [reward(answer, {"capital": "Oslo"}) for answer in ("oslo.", "It is Oslo", "Bergen")] == [1, 0.5, 0]


def test_the_loop_of_ones_own(tiny_model, capsys):
    runpy.run_path(str(ROOT / "examples/own_loop.py"))["main"](tiny_model)
    assert re.findall(r"^step (\d)  reward \S+  kept [1-4]/4  MI ", capsys.readouterr().out, re.M) == ["1", "2", "3"]


def test_the_script_with_a_class_and_a_callback(tiny_model, tmp_path, capsys):
    small = {"model.name": tiny_model, "train.steps": 2, "eval.episodes": 4, "output_dir": tmp_path / "run"}
    runpy.run_path(str(ROOT / "examples/from_python.py"))["main"](**small)
    output = capsys.readouterr().out
    assert (output.count("for example"), "After 2 steps, success is" in output) == (2, True)


def test_the_warm_start(tiny_model, tmp_path, capsys):
    small = {"model.name": tiny_model, "train.steps": 1, "eval.episodes": 2, "rollout.prompts": 2}
    runpy.run_path(str(ROOT / "examples/warm_start/run.py"))["main"](0, tmp_path, **small)
    assert "after RL." in capsys.readouterr().out
    assert read_lines(tmp_path / "seed_0/sft/metrics.jsonl")[-1]["train/updates"] == 1


@pytest.mark.slow
def test_the_distillation(tmp_path, capsys):
    small = {"train.steps": 2, "eval.every": 2, "eval.episodes": 4, "rollout.prompts": 2, "collapse.every": 1}
    distillation.main([0], tmp_path, **small)
    assert re.findall(r"^(\w+) +[\d,]+ tokens", capsys.readouterr().out, re.M)[::2] == ["rl", "teacher", "both"]


def test_the_readmes_task(train_briefly, tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parity.py").write_text(re.search(r"```python\n(# parity.py.*?)```", readme, re.S)[1])
    train_briefly(*re.search(r"^fastragen train (quickstart env.name=parity.*)$", readme, re.M)[1].split())


@pytest.mark.slow
def test_the_calculator(tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    small = {"model.name": tiny_model, "train.steps": 1, "rollout.prompts": 2, "eval.episodes": 2}
    runpy.run_path("examples/calculator/run.py")["main"](folder=tmp_path, **small)
    assert re.findall(r"^(.*): success 0.0%, 0.00 calls", capsys.readouterr().out, re.M)[-1] == "After RL"
    task = runpy.run_path("examples/calculator/task.py")
    assert (task["calculator"](" 12*3"), task["correct"]("12 * 3 is 36.", {"answer": 36})) == (36, True)
