"""Going back to an earlier checkpoint, by hand and by `collapse.alarm: recover`."""

import html
import json
import re
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastragen
from fastragen.cli.program import main
from fastragen.collapse.diagnosis import finding_of
from fastragen.config.loading import dump_config, load_saved_config
from fastragen.errors import RunError, UserError
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.folder import read_ending
from fastragen.run.reading import list_checkpoints, step_of
from fastragen.run.rewinding import abandon_after, read_recoveries
from tests.support.helpers import read_lines
from tests.support.jobs import assert_identical, results, run, running
from tests.support.synthetic import Lottery
from tests.support.tiers import slow_case
from tests.support.training import train


class Fragile(Lottery):
    """It always succeeds, until the run has logged step `lasts`. Then it never does, while the rate is over `bears`."""

    def __init__(self, folder, lasts=3, bears=5e-4):
        super().__init__()
        self.folder, self.lasts, self.bears = Path(folder), lasts, bears

    def step(self, action):
        observation, reward, *_ = super().step(action)
        rows = (self.folder / "metrics.jsonl").read_text().splitlines()
        rate = float(re.search(r"train:\n(?:.*\n)*?  lr: (.*)", (self.folder / "config.yaml").read_text())[1])
        is_broken = bool(rows) and json.loads(rows[-1])["step"] >= self.lasts and rate > self.bears
        return observation, reward, True, False, {"success": not is_broken}


@pytest.fixture
def fragile(make_config, tmp_path):
    def make(name="run", env=None, **changes):
        folder = str(tmp_path / name)
        values = {
            "env": {"name": f"{__name__}:Fragile", "folder": folder} | (env or {}),
            "rollout": {"prompts": 12, "group_size": 2, "max_turns": 1},
            "train": {"steps": 8},
            "checkpoint": {"every": 1, "keep": 1},
            "collapse": {"alarm": "recover"},
        }
        merged = {key: values.get(key, {}) | changes.get(key, {}) for key in values | changes}
        return make_config(output_dir=folder, **merged)

    return make


def saved_steps(folder):
    return list(map(step_of, list_checkpoints(Path(folder))))


@pytest.mark.slow
def test_the_last_healthy_checkpoint_is_kept_and_the_warning_says_how_to_go_back(fragile, caplog, tmp_path, capsys):
    config = fragile(collapse={"alarm": "warn"})
    rows = train(config)
    assert [row["alarm/warning"] for row in rows] == [0, 0, 0, 0, 1, 1, 1, 1]
    assert saved_steps(config.output_dir) == [2, 8]
    (warning,) = [message for message in caplog.messages if message.startswith("Warning")]
    assert re.search(r"at step 5: falling success\. Success has fallen from \d+% to 3\d%", warning)
    assert "Done, but with falling success" in capsys.readouterr().out

    folder = Path(config.output_dir)
    assert main(["diagnose", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["finding"]["kind"] == "falling success"
    assert main(["diagnose", str(folder / "rollouts/train_000002.jsonl")]) == 0
    assert "own figures" not in capsys.readouterr().out

    assert main(["train", str(folder / "config.yaml"), *warning.partition("To repair it, add ")[2].split()]) == 0
    assert [row["train/success"] > 0.8 for row in read_lines(folder / "metrics.jsonl")] == [True] * 8
    left = folder / "abandoned/001"
    assert read_lines(left / "metrics.jsonl") == rows and saved_steps(left) == [8]
    assert sorted(path.name for path in (left / "rollouts").iterdir()) == [f"train_{n:06d}.jsonl" for n in range(3, 9)]
    for command in (["show", left], ["report", left], ["export", left, tmp_path / "exported"]):
        assert main(list(map(str, command))) == 0


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 2])
def test_going_back_with_the_same_settings_repeats_the_run(make_config, tmp_path, step):
    settings = {"train": {"steps": 4}, "checkpoint": {"every": 1, "keep": 4}, "eval": {"every": 2}}
    config = make_config(**settings)
    train(config)
    fastragen.train(config, resume=True, from_step=step)
    assert_identical(config, make_config(output_dir=str(tmp_path / "run/abandoned/001")))


def test_a_step_without_a_checkpoint_is_refused_and_nothing_moves(make_config, capsys):
    config = make_config(checkpoint={"every": 2}, train={"steps": 4})
    rows = train(config)
    with pytest.raises(UserError, match=r"no checkpoint of step 3. It can go back to these: 0, 2, 4\."):
        fastragen.train(config, resume=True, from_step=3)
    with pytest.raises(UserError, match=r"past train\.steps"):
        fastragen.train(config, resume=True, from_step=2, overrides={"train.steps": 1})
    assert main(["train", f"{config.output_dir}/config.yaml", "--from-step", "2"]) == 2
    assert "goes with --resume" in capsys.readouterr().err
    assert read_lines(f"{config.output_dir}/metrics.jsonl") == rows and saved_steps(config.output_dir) == [2, 4]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        slow_case({"checkpoint": {"every": 0}}),
        slow_case({"algorithm": {"name": "ppo", "kl_coef": 0.01}, "lora": {"rank": 2}}),
        slow_case({"filter": {"screen": True, "pilots": 2}, "rollout": {"group_size": 3}}),
    ],
)
def test_a_recovery_is_the_run_that_going_back_by_hand_gives(fragile, caplog, changes):
    config = fragile(**changes)
    rows = train(config)
    (recovery,) = read_recoveries(Path(config.output_dir))
    back_to = 2 if config.checkpoint.every else 0
    assert (recovery.step, recovery.back_to, recovery.changes) == (5, back_to, {"train.lr": [1e-3, 2.5e-4]})
    assert f"Recovery 1 of 3 goes back to step {back_to}, with train.lr=0.00025" in caplog.text
    assert [row["train/lr"] for row in rows] == [1e-3] * back_to + [2.5e-4] * (8 - back_to)

    by_hand = fragile("by hand", **changes | {"collapse": {"alarm": "warn"}})
    if back_to:
        train(by_hand.changed(train={"steps": back_to}))
    expected = train(by_hand.changed(train={"lr": 2.5e-4}), resume=True)
    assert [row["train/grad_norm"] for row in rows] == [row["train/grad_norm"] for row in expected]


@pytest.mark.slow
def test_after_its_attempts_a_run_fails_with_the_healthy_model(fragile, tmp_path, capsys):
    config = fragile(env={"bears": 0}, collapse={"attempts": 2})
    (file := tmp_path / "config.yaml").write_text(dump_config(config))
    folder = Path(config.output_dir)
    for _ in range(2):  # a job that is queued again stays ended
        assert main(["train", str(file), "--resume"]) == 1
        assert "Gave up on falling success after 2 recoveries, and went back to step 2" in capsys.readouterr().err
        assert [own.changes.get("train.lr", [0, 0])[1] for own in read_recoveries(folder)] == [2.5e-4, 6.3e-5, 0]
    healthy = fragile("healthy", collapse={"alarm": "warn"}, train={"steps": 2})
    train(healthy)
    torch.testing.assert_close(load_file(folder / "model/model.safetensors"), results(healthy)[1], rtol=0, atol=0)

    assert main(["report", str(folder)]) == 0
    table = html.unescape(
        re.search(r'<table id="recoveries">.*?</table>', (folder / "report.html").read_text(), re.S)[0]
    )
    assert table.count("falling success") == 3 and "train.lr: 0.001 → 0.00025" in table and "Gave up" in table

    with pytest.raises(RunError, match="Gave up"):  # other settings bring new attempts
        fastragen.train(config, resume=True, overrides={"train.lr": 1e-5, "collapse.attempts": 1})
    assert [own.counts for own in read_recoveries(folder)] == [False] * 3 + [True] * 2


@pytest.mark.slow
def test_a_resumed_run_keeps_its_remedies_unless_they_are_overridden(fragile):
    config = fragile(train={"steps": 6})
    train(config)
    for steps, given, expected in ((7, 1e-3, 2.5e-4), (8, 1e-4, 1e-4)):
        rows = train(config.changed(train={"steps": steps, "lr": given}), resume=True)
        assert rows[-1]["train/lr"] == load_saved_config(Path(config.output_dir, "config.yaml")).train.lr == expected


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"rollout": {"staleness": 2}, "log": {"tensorboard": True}}])
def test_on_two_ranks_through_a_signal(fragile, changes):
    config = fragile(train={"steps": 30}, **changes)
    with running(config, ranks=2) as job:
        job.wait_until(lambda: "Recovery 1 of 3" in job.output)
        job.processes[0].terminate()
        job.expect(128 + signal.SIGTERM)
    run(config, "--resume", "train.steps=12", ranks=2)
    rows = results(config)[0]
    assert len(read_recoveries(Path(config.output_dir))) == 1
    assert [row["step"] for row in rows if row["train/success"] > 0.8] == list(range(1, 13))


@pytest.mark.parametrize(("coefficient", "notices"), [(0.001, 0), (2.0, 1)])
def test_a_strong_bonus_is_named_at_the_first_step_and_sets_off_no_recovery(make_config, caplog, coefficient, notices):
    config = make_config(algorithm={"entropy_coef": coefficient}, collapse={"alarm": "recover"}, train={"lr": 1e-6})
    train(config)
    found = [message for message in caplog.messages if "at risk of collapse" in message]
    assert len(found) == notices
    assert all(re.match(r"At step 1 .* Try algorithm.entropy_coef=0\.\d+\.$", message) for message in found)
    assert not read_recoveries(Path(config.output_dir))


def test_a_run_that_keeps_nothing_says_why(make_config, caplog):
    config = make_config(rollout={"max_tokens": 2, "think_budget": None}, train={"steps": 6})
    reason = fastragen.train(config).reason
    assert reason.startswith("Done, but stuck. The filter has kept nothing for 6 steps") and "max_tokens" in reason
    assert sum("the run is stuck" in message for message in caplog.messages) == 1


def test_a_crash_while_giving_up_does_not_pass_off_the_harmed_model(fragile, monkeypatch):
    config = fragile(env={"bears": 0}, collapse={"attempts": 1})
    folder, load, loads = Path(config.output_dir), Checkpoints.load, []

    def load_once(*arguments):
        loads.append(load(*arguments))
        if len(loads) == 2:
            raise MemoryError

    monkeypatch.setattr(Checkpoints, "load", load_once)
    with pytest.raises(MemoryError):
        train(config)
    with pytest.raises(RunError, match="went back to step 2"):
        train(config, resume=True)
    assert read_ending(folder)["step"] == 2


@pytest.mark.parametrize("alarm", ["recover", slow_case("warn")])
def test_a_checkpoint_that_passed_its_validation_does_not_yet_displace_the_healthy_one(fragile, monkeypatch, alarm):
    monkeypatch.setattr("fastragen.run.progress.merit", lambda row: row["step"])  # so that none is kept as the best
    config = fragile(eval={"every": 1}, train={"steps": 5}, collapse={"alarm": alarm})
    train(config)
    if alarm == "warn":
        assert saved_steps(config.output_dir) == [2, 5]
    else:
        assert [own.back_to for own in read_recoveries(Path(config.output_dir))] == [2]


def test_the_way_on_after_giving_up_is_accepted_and_keeps_the_remedies(fragile, tmp_path, capsys):
    config = fragile(env={"bears": 0}, collapse={"attempts": 1}, train={"steps": 5})
    (file := tmp_path / "config.yaml").write_text(dump_config(config))
    assert main(["train", str(file)]) == 1
    flags = re.search(r"a remedy,\s+or\s+(.*)\.$", capsys.readouterr().out, re.S)[1].split()
    assert main(["train", str(file), *flags]) == 0
    assert read_lines(f"{config.output_dir}/metrics.jsonl")[-1]["train/lr"] == 2.5e-4


def test_a_higher_temperature_is_no_rise_in_entropy(fragile):
    config = fragile(env={"lasts": 99}, train={"steps": 4, "lr": 1e-9})
    train(config.changed(rollout={"temperature": 0.01}))
    rows = train(config.changed(train={"steps": 9}), resume=True)
    assert rows[-1]["rollout/entropy"] > 2 * rows[0]["rollout/entropy"]
    assert not read_recoveries(Path(config.output_dir)) and finding_of(rows, config) is None


def test_going_back_leaves_the_model_of_an_earlier_step(make_config):
    config = make_config(checkpoint={"every": 1, "keep": 3}, train={"steps": 3})
    train(config)
    folder = Path(config.output_dir)
    (folder / "model/fastragen.json").write_text(json.dumps({"version": 1, "step": 1, "reason": "Done"}))
    assert not (abandon_after(folder, 2) / "model").exists()


def test_a_run_that_keeps_nothing_since_its_collapse_is_not_called_stuck(fragile, monkeypatch, caplog):
    monkeypatch.setattr("fastragen.update.selection.select_groups", lambda *_, **__: [])
    config = fragile(env={"lasts": 2}, collapse={"alarm": "warn"}, train={"steps": 6}, checkpoint={"every": 0})
    assert fastragen.train(config).reason == "Done, but with falling success"
    assert "the run is stuck" not in caplog.text
