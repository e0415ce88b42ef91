"""A run that fails or is stopped keeps its finished steps, and goes on where it can."""

import json
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fastragen.cli.program import main
from fastragen.config.loading import dump_config
from fastragen.distributed.world import World
from fastragen.errors import Interrupted, RunError, UserError
from fastragen.rollout import batch
from fastragen.rollout.runtime import time_limits
from fastragen.trainer import Trainer
from tests.support.helpers import write_rows
from tests.support.jobs import assert_identical, results, run
from tests.support.servers import hosting
from tests.support.synthetic import Lottery
from tests.support.tiers import slow_case
from tests.support.training import make_trainer, train


@pytest.fixture
def named(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "PAUSE", 0.05)

    def make(name, steps=4, **changes):
        changes["train"] = {"steps": steps} | changes.get("train", {})
        return make_config(output_dir=str(tmp_path / name), **changes)

    return make


def saved(config):
    return [int(path.name.removeprefix("step_")) for path in Path(config.output_dir).glob("checkpoints/*")]


def http(server):
    return {"name": "http", "url": server.url, "retries": 0}


def dying(serve, at_step, afterwards=lambda server: None):
    """A server that goes away at its nth request for a step, and hangs up on those that it has taken in."""
    respond, lock, steps = hosting(Lottery), threading.Lock(), []

    def respond_until_then(path, message):
        with lock:
            steps.extend([path] * (path == "/step"))
            if len(steps) < at_step:
                return respond(path, message)
            if len(steps) == at_step and path == "/step":
                threading.Thread(target=lambda: (server.stop(), afterwards(server))).start()

    server = serve(respond_until_then)
    return server


@pytest.mark.slow
def test_a_server_that_restarts_in_a_step_changes_nothing(named, serve, caplog):
    def restart(server):
        time.sleep(0.5)
        serve(hosting(Lottery), server.server_port)

    interrupted = named("interrupted", env=http(dying(serve, 65, restart)))
    train(interrupted)
    assert "are played again" in caplog.text
    train(named("local"))
    (rows, weights), (expected_rows, expected_weights) = results(interrupted), results(named("local"))
    for key in ("train/episodes", "train/reward", "train/loss"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected_rows], abs=1e-5)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=interrupted.train.lr / 2)


@pytest.mark.slow
def test_a_server_that_stays_down_ends_the_run_which_resumes_on_another(named, serve, caplog):
    config = named("run", env=http(dying(serve, 50)), rollout={"outage_wait": 0.3})
    with pytest.raises(RunError, match="did not answer"):
        train(config)
    assert saved(config) == [2]
    rows = train(named("run", env=http(serve(hosting(Lottery))) | {"timeout": 20}), resume=True)
    assert [(row["step"], row["train/episodes"]) for row in rows] == [(step, 12) for step in (1, 2, 3, 4)]
    assert "env.url changes from" in caplog.text


def test_a_server_that_never_answered_is_not_waited_for(named, serve, caplog):
    (server := serve(hosting(Lottery))).stop()
    with pytest.raises(RunError, match="12 of 12 episodes failed"):
        train(named("run", env=http(server), rollout={"outage_wait": 3600}))
    assert "played again" not in caplog.text


def test_an_episode_that_the_server_always_fails_is_played_only_twice(named, serve):
    respond, seeds = hosting(Lottery), []

    def failing_one_task(path, message):
        seeds.extend([message["seed"]] if path == "/reset" else [])
        return (500, b"bug") if message.get("seed", 1) % 3 == 0 else respond(path, message)

    (row,) = train(named("run", 1, env=http(serve(failing_one_task)), rollout={"outage_wait": 3600}))
    assert (row["train/failed_episodes"], len(seeds)) == (4, 16)


def fail_at_call(owner, method, number):
    original, calls = getattr(owner, method), []

    def failing(*arguments, **options):
        calls.append(None)
        return torch.empty(2**60) if len(calls) == number else original(*arguments, **options)

    setattr(owner, method, failing)


@pytest.mark.parametrize(
    ("part", "method", "call"),
    [
        ("driver", "play", 4),
        slow_case("collector", "validation", 2),
        slow_case("record", "save_matrices", 3),
        slow_case("learner", "prepare", 3),
    ],
)
def test_any_failure_saves_the_finished_steps(named, part, method, call):
    failed, whole = (named(name, 3, eval={"every": 2}, collapse={"every": 1}) for name in ("failed", "whole"))
    trainer = make_trainer(failed)
    fail_at_call(getattr(trainer, part), method, call)
    with pytest.raises(RunError, match="Out of memory"):
        trainer.run()
    assert saved(failed) == [2]
    train(failed, resume=True)
    train(whole)
    assert_identical(failed, whole)


@pytest.mark.slow
@pytest.mark.parametrize(("every", "step", "updates"), [(50, 3, [2, 2, 1, 2]), (2, 2, [2, 2, 2, 2])])
def test_a_step_that_fails_between_two_mini_batches_is_never_trained_on_twice(named, every, step, updates):
    """It counts as far as it got, unless the step before it has a checkpoint."""
    config = named("run", train={"mini_batch": 6}, filter={"strategy": "none"}, checkpoint={"every": every})
    trainer = make_trainer(config)
    fail_at_call(trainer.learner, "accumulate_gradients", 6)
    with pytest.raises(RunError, match="Out of memory"):
        trainer.run()
    assert saved(config) == [step]
    resumed = Trainer(config, World(), resume=True)
    rows = resumed.run()
    assert [(row["train/updates"], row["train/kept_episodes"]) for row in rows] == [(count, 12) for count in updates]
    assert {int(state["step"]) for state in resumed.learner.optimizer.state.values()} == {sum(updates)}
    assert main(["report", config.output_dir]) == 0


@pytest.mark.slow
def test_an_engine_that_goes_wrong_is_stopped_before_it_is_trained_on(named):
    failed, whole = (named(name, 3, algorithm={"name": "ppo"}, train={"mini_batch": 4}) for name in ("failed", "whole"))
    trainer = make_trainer(failed)
    play = trainer.collector.play

    def wrong_in_step_3(*arguments):
        episodes = play(*arguments)
        for episode in episodes[-4:] * (trainer.record.progress.step == 2):
            episode.logprobs = [value - 1 for value in episode.logprobs]
        return episodes

    trainer.collector.play = wrong_in_step_3
    with pytest.raises(RunError, match="At step 3 the engine's log-probs differ"):
        trainer.run()
    train(failed, resume=True)
    train(whole)
    assert_identical(failed, whole)


class Slow(Lottery):
    """From its second batch on, each step waits without end, and the first has the process signalled."""

    resets = 0
    release = threading.Event()

    def __init__(self, blocking, swallows):
        super().__init__()
        self.blocking = blocking
        self.swallows = swallows

    def reset(self, *, seed, options):
        Slow.resets += 1
        if Slow.resets == 13:
            threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGTERM]).start()
        return super().reset(seed=seed, options=options)

    def step(self, action):
        while Slow.resets > 12 and not Slow.release.is_set():
            try:
                Slow.release.wait()
            except BaseException:
                if not self.swallows:
                    raise
        return super().step(action)


@pytest.mark.parametrize(("blocking", "swallows"), [(False, False), (False, True), (True, False)])
def test_a_signal_does_not_wait_for_the_tasks_calls(named, blocking, swallows, monkeypatch):
    monkeypatch.setattr(time_limits, "_PATIENCE", 0.05)
    Slow.resets, Slow.release = 0, threading.Event()
    env = {"name": "tests.run.test_failures:Slow", "blocking": blocking, "swallows": swallows}
    config = named("run", env=env, rollout={"env_timeout": 3600})
    with pytest.raises(Interrupted):
        train(config)
    Slow.release.set()
    assert saved(config) == [1]


class Untidy(Lottery):
    def reset(self, *, seed, options):
        threading.Thread(target=threading.Event().wait, name="poller").start()
        return super().reset(seed=seed, options=options)


def test_a_thread_that_a_task_leaves_running_does_not_hold_up_the_exit(named):
    output = run(named("run", 1, env={"name": "tests.run.test_failures:Untidy"}, rollout={"prompts": 1}))
    assert "Done." in output
    assert "still running: poller" in output


def length_reward(answer, row):
    return len(answer)


@pytest.mark.slow
def test_resuming_on_other_data_is_refused_unless_asked_for(named, tmp_path, caplog):
    def config(steps, data, **changes):
        env = {"name": "dataset", "data": data, "reward": "tests.run.test_failures:length_reward"}
        return named("run", steps, env=env, **changes)

    rows = [{"question": f"Say {number}."} for number in range(20)]
    train(config(1, write_rows(tmp_path, rows)))
    (tmp_path / "moved.json").write_text(json.dumps(rows, indent=1))
    train(config(2, str(tmp_path / "moved.json")), resume=True)
    for other in (rows[1:], rows[::-1]):
        with pytest.raises(UserError, match=r"The data of env has changed.*allow_new_data=true"):
            train(config(3, write_rows(tmp_path, other)), resume=True)
    assert "has changed" not in caplog.text
    train(config(3, write_rows(tmp_path, rows[1:]), checkpoint={"allow_new_data": True}), resume=True)
    train(config(4, write_rows(tmp_path, rows[1:])), resume=True)
    assert caplog.text.count("has changed") == 1


def test_a_task_of_a_mixture_may_move_to_another_server_but_not_change(named, serve):
    def config(steps, **options):
        return named("run", steps, env={"name": "mixture", "tasks": {"far": http(serve(hosting(Lottery))) | options}})

    train(config(1))
    assert len(train(config(2), resume=True)) == 2
    with pytest.raises(UserError, match=r"env\.tasks\.far\.max_actions was None"):
        train(config(3, max_actions=2), resume=True)


@pytest.mark.slow
@pytest.mark.parametrize("content", ["", "[]", '{"step": 1}'])
def test_a_damaged_record_of_the_ending_is_named(named, tmp_path, content, capsys):
    train(named("run", 1))
    (tmp_path / "run/model/fastragen.json").write_text(content)
    for command in (["report", f"{tmp_path}/run"], ["train", f"{tmp_path}/run/config.yaml", "--resume"]):
        assert main(command) == 2
        assert "fastragen.json" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("source", "lora"), [("checkpoints/step_000002", {}), ("model", {"rank": 2})])
def test_a_run_starts_from_a_checkpoint_or_an_adapter_and_outlives_it(named, tiny_model, tmp_path, source, lora):
    train(named("first", 2, lora=lora))
    whole = AutoModelForCausalLM.from_pretrained(tiny_model if lora else tmp_path / "first/model")
    if lora:
        whole = PeftModel.from_pretrained(whole, tmp_path / "first/model").merge_and_unload()
    shutil.copytree(tiny_model, tmp_path / "whole")
    whole.save_pretrained(tmp_path / "whole")

    def config(name, steps, model):
        return named(name, steps, model={"name": str(tmp_path / model)}, algorithm={"kl_coef": 0.1})

    (tmp_path / "config.yaml").write_text(dump_config(config("second", 1, f"first/{source}")))
    assert main(["plan", str(tmp_path / "config.yaml")]) == 0
    train(config("second", 1, f"first/{source}"))
    shutil.rmtree(tmp_path / "first")
    train(config("second", 2, f"first/{source}"), resume=True)
    train(config("expected", 2, "whole"))
    assert_identical(named("second"), named("expected"))

    train(named("third", 1, model={"name": str(tmp_path / "second/checkpoints/step_000002")}, train={"lr": 0}))
    weights = load_file(tmp_path / "third/model/model.safetensors")
    torch.testing.assert_close(weights, results(named("second"))[1], rtol=0, atol=0)


def test_a_run_in_which_nothing_is_answered_says_so_and_why(named, caplog):
    train(named("run", 2, rollout={"max_tokens": 2, "think_budget": None}))
    assert caplog.text.count("the task was never given one") == 1
    assert "were cut off" in caplog.text
    assert "No step made an update" in caplog.text
