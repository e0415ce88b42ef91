import json
import os
import random
import re
import resource
import shutil
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

from fastragen.distributed.world import World
from fastragen.errors import Interrupted, UserError
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.progress import Progress
from fastragen.trainer import Trainer
from tests.support.helpers import read_lines
from tests.support.jobs import assert_identical, results, run, running
from tests.support.synthetic import Lottery
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import train


@pytest.fixture
def named(make_config, tmp_path):
    """Uses everything that a resume must carry on: mini-batches, the reference, validation and the averages."""

    def make(name, steps=4, every=1, **changes):
        settings = {
            "train": {"steps": steps, "mini_batch": 5},
            "algorithm": {"kl_coef": 0.1},
            "eval": {"every": 2},
            "collapse": {"every": 1},
            "checkpoint": {"every": every},
        }
        return make_config(output_dir=str(tmp_path / name), **settings | changes)

    return make


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [exhaustive_case(1), 2])
def test_killed_at_random_moments_the_run_ends_bit_for_bit_the_same(named, tmp_path, ranks):
    whole, killed, rng = named("whole", 24, every=2), named("killed", 24, every=2), random.Random(0)
    during_a_save = 0
    run(whole, ranks=ranks)
    for attempt in range(6):
        with running(killed, "--resume", ranks=ranks) as job:
            if attempt == 0:  # before there is any checkpoint
                job.wait_until(lambda: "step  0/" in job.output)
            else:
                job.wait_until(lambda: re.search(r"ETA", job.output))
            if attempt % 2:
                job.wait_until(lambda: any((tmp_path / "killed").glob("checkpoints/*.partial/*.distcp")))
            else:
                time.sleep(rng.uniform(0, 0.15) * bool(attempt))
        during_a_save += any((tmp_path / "killed").glob("checkpoints/*.partial"))
    assert during_a_save
    assert not (tmp_path / "killed/model").exists()
    with (tmp_path / "killed/metrics.jsonl").open("a") as file:
        file.write('{"version": 1, "st')  # a line that was being written
    run(killed, "--resume", ranks=ranks)
    assert_identical(killed, whole)
    assert [row["step"] for row in results(killed)[0]] == list(range(25))
    assert saved(tmp_path / "killed") == saved(tmp_path / "whole")


class Signaller(Lottery):
    """Signals its own process at the nth reset."""

    countdown, number = 0, signal.SIGTERM

    def reset(self, *, seed, options):
        Signaller.countdown -= 1
        if Signaller.countdown == 0:
            signal.raise_signal(Signaller.number)
        return super().reset(seed=seed, options=options)


@pytest.mark.usefixtures("heeding_hang_ups")
@pytest.mark.parametrize(
    ("resets", "number", "checkpoints"),
    [
        slow_case(2, signal.SIGTERM, []),
        (20, signal.SIGINT, ["step_000001"]),
        slow_case(30, signal.SIGHUP, ["step_000002"]),
    ],
    ids=["in the first validation", "in a rollout", "between an update and its validation"],
)
def test_a_signal_saves_and_the_resumed_run_is_identical(named, tmp_path, resets, number, checkpoints):
    stopped, whole = (named(name, every=0, env={"name": "tests.run.test_checkpoints:Signaller"}) for name in "ab")
    Signaller.countdown, Signaller.number = resets, number
    handler = signal.getsignal(signal.SIGINT)  # a background job starts with it ignored
    with pytest.raises(Interrupted) as interruption:
        train(stopped)
    assert interruption.value.signal == number
    assert [path.name for path in tmp_path.glob("a/checkpoints/*")] == checkpoints
    assert signal.getsignal(signal.SIGINT) is handler
    train(stopped, resume=True)
    train(whole)
    assert_identical(stopped, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "critic": {"lr": 1e-3}},
        {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "lora": {"rank": 2, "export": "merged"}},
        {"algorithm": {"name": "dapo"}, "env": {"name": "tests.support.tasks:Flat", "period": 3}},
    ],
    ids=["ppo", "ppo and lora", "dapo"],
)
def test_every_kind_of_run_resumes_exactly(named, changes):
    for name, steps in (("halves", 2), ("halves", 4), ("whole", 4)):
        train(named(name, **changes, train={"steps": steps, "lr_warmup": 4}), resume=True)
    assert_identical(named("halves"), named("whole"))


def test_ctrl_c_exits_130_without_a_traceback(named, tmp_path):
    with running(named("run", 10000, every=0)) as job:
        job.wait_until(lambda: "ETA" in job.output)
        os.kill(job.workers()[0], signal.SIGINT)
        assert "Traceback" not in job.expect(130)
    assert len(saved(tmp_path / "run")) == 1


def test_a_checkpoint_from_before_any_update_resumes_exactly(named):
    """Initializing the optimizer by a dummy step, as is usual, would leave its step count at 1."""
    silent = {"rollout": {"max_tokens": 2, "think_budget": None}}
    train(named("run", 1, **silent))
    trainer = Trainer(named("run", 1, **silent), World(), resume=True)
    trainer.run()
    assert {int(state["step"]) for state in trainer.learner.optimizer.state.values()} == {0}


@pytest.mark.slow
def test_the_last_few_and_the_best_are_kept(named, tmp_path):
    trainer = Trainer(named("run", 11, checkpoint={"every": 3, "keep": 2}), World())
    trainer.validate = lambda step: {"val/success": {0: 1.0, 2: 0.3, 4: 0.6, 8: 0.6}.get(step, 0.1), "val/reward": 0}
    trainer.run()
    assert saved(tmp_path / "run") == ["step_000008", "step_000009", "step_000011"]


def test_of_equal_validations_the_latest_that_still_has_a_checkpoint_is_kept(tmp_path):
    """An earlier release kept only the first of them."""
    for step in (2, 3, 6):
        (tmp_path / f"checkpoints/step_{step:06d}").mkdir(parents=True)
    successes = {2: 0.6, 3: 0.1, 4: 0.6, 6: 0.1}
    rows = [{"step": step, "val/success": success, "val/reward": 0} for step, success in successes.items()]
    Checkpoints(tmp_path, World()).prune(1, Progress(history=rows).ranked_steps())
    assert saved(tmp_path) == ["step_000002", "step_000006"]


def flip_a_bit(folder):
    path = next(folder.glob("*.distcp"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        slow_case(flip_a_bit),
        exhaustive_case(lambda folder: (folder / ".metadata").unlink()),
        exhaustive_case(lambda folder: (folder / "progress.json").write_text("{")),
        slow_case(lambda folder: (folder / "manifest.json").write_text("")),
    ],
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(named, tmp_path, damage, caplog):
    train(named("a", 4))
    damage(tmp_path / "a/checkpoints/step_000004")
    train(named("a", 5), resume=True)
    assert re.search(r"step_000004 is damaged \(.+\), so step_000003 is used", caplog.text)
    assert "step_000004.damaged" in saved(tmp_path / "a")
    assert [row["step"] for row in read_lines(tmp_path / "a/metrics.superseded.jsonl")] == [4]
    train(named("b", 5))
    assert_identical(named("a"), named("b"))


@pytest.mark.slow
def test_a_full_disk_is_reported_and_the_earlier_checkpoint_still_works(named, tmp_path):
    train(named("a", 2))
    small_files_only = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    output = run(named("a", 4), "--resume", status=1, prepare=small_files_only)
    assert re.search(r"Could not save .*step_000003 .*File too large.*step_000002 is intact", output)
    assert "Traceback" not in output
    assert saved(tmp_path / "a") == ["step_000001", "step_000002"]
    train(named("a", 4), resume=True)
    train(named("b", 4))
    assert_identical(named("a"), named("b"))


def test_a_full_disk_at_the_export_is_reported(named, tmp_path):
    train(named("a", 1))
    shutil.rmtree(tmp_path / "a/model")
    small_files_only = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50_000, 50_000))
    output = run(named("a", 1), "--resume", status=1, prepare=small_files_only)
    assert re.search(r"error: Could not save .*model .*File too large", output)
    assert not list(tmp_path.glob("a/model*"))


@pytest.mark.slow
def test_what_resume_refuses_it_leaves_untouched(named, tmp_path, caplog):
    def refusal(config):
        before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        with pytest.raises(UserError) as error:
            train(config, resume=True)
        assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
        return str(error.value)

    train(named("none", 1, every=0))
    assert "left no checkpoint" in refusal(named("none", 2))
    assert "from the beginning" not in caplog.text
    train(named("ahead", 2))
    assert "is at step 2, past train.steps (1)" in refusal(named("ahead", 1))
    train(named("run", 1))
    assert "seed was 0" in refusal(named("run", 2, seed=1))
    train(named("run", 3, every=0), resume=True)
    assert "finished at step 3, and its newest checkpoint is from step 1" in refusal(named("run", 2))
    flip_a_bit(tmp_path / "run/checkpoints/step_000001")
    assert "Every checkpoint is damaged" in refusal(named("run", 4))
    (tmp_path / "run/checkpoints/step_000001/manifest.json").write_text(json.dumps({"version": 2}))
    assert "needs a newer fastragen" in refusal(named("run", 2))


def test_two_jobs_cannot_share_a_folder(named):
    trainer = Trainer(named("run"), World())
    with trainer.record.open({}), pytest.raises(UserError, match="Another process is training"):
        train(named("run"), resume=True)


def test_a_new_learning_rate_applies_on_resume(named, caplog):
    train(named("run", 1))
    before = results(named("run"))[1]
    before = {name: weight.clone() for name, weight in before.items()}
    rows = train(named("run", train={"steps": 2, "lr": 0}), resume=True)
    assert "train.lr changes from 0.001 to 0.0" in caplog.text
    assert rows[-1]["train/updates"]
    torch.testing.assert_close(results(named("run"))[1], before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_itself_reads_a_checkpoints_weights(named, tiny_model, tmp_path):
    train(named("run", 1))
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    dcp.load({"model": weights}, checkpoint_id=tmp_path / "run/checkpoints/step_000001")
    expected = results(named("run"))[1]
    torch.testing.assert_close({name: model.state_dict()[name] for name in expected}, expected, rtol=0, atol=0)
