"""Several ranks, as real processes over gloo."""

import itertools
import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import fastragen
from fastragen.distributed.world import World
from fastragen.rollout.driver import Driver
from fastragen.trainer import Trainer
from tests.support import api_worker, gradient_worker
from tests.support.helpers import assert_near, assert_same_gradients, read_lines
from tests.support.jobs import PYTHON, assert_identical, nodes, results, run, running, torchrun
from tests.support.synthetic import Lottery, random_model, save_model
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import train

# At 0.5 and at 0.6, a draw lies within 3e-7 of the border between two tokens, and so rounding decides it.
FULL = {
    "eval": {"every": 2, "temperature": 0.7},
    "collapse": {"every": 1},
    "algorithm": {"kl_coef": 0.1},
    "checkpoint": {"every": 1},
}
FUSED_PPO = {"algorithm": {"name": "ppo"}, "train": {"fuse_layers": True, "activation_checkpointing": True}}


def assert_same_run(config, expected_config):
    """Up to rounding, which AdamW magnifies in a gradient that is nearly 0."""
    (rows, weights), (expected_rows, expected_weights) = results(config), results(expected_config)
    assert sum(row.get("train/updates", 0) for row in rows) > 0
    for row, expected in zip(rows, expected_rows, strict=True):
        for key in [key for key in expected if key.endswith("_computed")]:  # each rank computes its own first prefix
            assert 0 < row.pop(key) <= expected[key.replace("computed", "represented")]
            del expected[key]
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=config.train.lr / 2)


@pytest.mark.parametrize(
    ("ranks", "changes", "share"),
    [
        (2, {}, 0.5),
        slow_case(
            2,
            {
                "algorithm": {"name": "ppo"},
                "parallel": {"cpu_offload": True},
                "train": {"activation_checkpointing": True},
            },
            0.5,
        ),
        slow_case(2, FUSED_PPO | {"lora": {"rank": 4}}, 0.5),
        exhaustive_case(2, FUSED_PPO, 0.5),
        slow_case(2, {"parallel": {"cpu_offload": True, "keep_gathered": False}}, 0.5),
        slow_case(2, {"parallel": {"shard_size": 1}, "lora": {"rank": 4}}, 1),
        slow_case(4, {"parallel": {"shard_size": 2}}, 0.5),
        slow_case(3, {}, 0.34),
    ],
    ids=[
        "sharded",
        "ppo, offloaded and recomputed",
        "fused ppo with lora",
        "fused ppo",
        "offloaded in each pass",
        "replicated lora",
        "sharded and replicated",
        "uneven shards",
    ],
)
def test_any_number_of_ranks_gives_one_ranks_gradients(make_config, tmp_path, ranks, changes, share):
    settings = {"algorithm": {"kl_coef": 0.1, "importance_cap": 2}, "train": {"lr": 0, "token_budget": 64}}
    settings["algorithm"] |= changes.get("algorithm", {})
    settings["lora"] = changes.get("lora", {})
    expected = gradient_worker.measure(Trainer(make_config(**settings), World()))
    config = make_config(**changes | settings | {"train": settings["train"] | changes.get("train", {})})
    run(config, ranks=ranks, module=["tests.support.gradient_worker"])
    actual = torch.load(tmp_path / "run.pt")
    for name in gradient_worker.batches():
        assert_same_gradients(actual[name]["gradients"], expected[name]["gradients"], 1e-5)
        assert actual[name]["report"] == pytest.approx(expected[name]["report"], rel=1e-5, abs=1e-7)
    idle_passes = 2 if settings["lora"] else 1  # under LoRA, the policy is also the reference
    assert min(actual["an idle rank"]["tokens"]) == idle_passes
    assert max(actual["uneven work"]["tokens"]) < expected["uneven work"]["tokens"][0]
    assert_near(actual["matrix"], expected["matrix"], 1e-5)
    assert actual["share of the weights"] == pytest.approx(share, abs=0.01)


PPO = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "critic": {"lr": 1e-3}, "gradients": {"every": 2, "buckets": 3}}


@pytest.mark.parametrize(
    ("changes", "flags", "start"),
    [
        exhaustive_case(PPO, ["--nproc", "2"], {"launcher": PYTHON}),
        slow_case(PPO | {"lora": {"rank": 3, "export": "merged", "alpha": 3}}, [], {"ranks": 2}),
    ],
    ids=["ppo by --nproc", "ppo and lora"],
)
def test_two_ranks_train_as_one_does_and_resume_on_other_numbers(make_config, tmp_path, changes, flags, start):
    def config(name, steps):
        return make_config(output_dir=str(tmp_path / name), train={"steps": steps, "lr": 1e-4}, **FULL | changes)

    train(config("alone", 6))
    output = run(config("mixed", 2), *flags, **start)
    assert output.count("step 2/2") == 1
    assert "2 × cpu, float32, FSDP2" in output
    train(config("mixed", 4), resume=True)
    run(config("mixed", 6), "--resume", ranks=2)
    assert_same_run(config("mixed", 6), config("alone", 6))


@pytest.mark.parametrize(
    "start", [slow_case({"ranks": 2}), exhaustive_case({"launcher": torchrun(2)})], ids=["forked", "torchrun"]
)
def test_a_script_makes_several_runs_on_two_ranks_as_on_one(start, make_config, tmp_path):
    """Its loss is over whole episodes, whose turns are sequences of their own, and so go to different ranks."""
    changes = {
        "train": {"token_budget": 32, "lr": 1e-4},
        "rollout": {"context_turns": 1},
        "filter": {"strategy": "none"},
        "eval": {"temperature": FULL["eval"]["temperature"]},
    }
    expected = api_worker.script(make_config(**changes, output_dir=str(tmp_path / "alone")))
    run(make_config(**changes), module=["tests.support.api_worker"], **start)
    # Of the very same weights: a difference in rounding is enough to move a draw to the next token.
    alone = fastragen.evaluate(make_config(**changes, model={"name": str(tmp_path / "run/rl/model")}))
    for rank in range(2):
        (found,) = read_lines(tmp_path / f"run/rank_{rank}.json")
        assert found["failure"] == [True, ["step_000001"]]
        assert found["reward"] == pytest.approx(alone["val/reward"])
        assert len(found["rl"]) == 2
        for row, other in zip(found["sft"] + found["rl"], expected["sft"] + expected["rl"], strict=True):
            keys = [key for key in other if key.startswith("train/")]
            assert [row[key] for key in keys] == pytest.approx([other[key] for key in keys], rel=1e-3, abs=1e-5)


def test_nproc_reports_a_mistake_once(make_config):
    output = run(make_config(parallel={"shard_size": 3}), "--nproc", "2", status=2)
    assert output == "error: parallel.shard_size is 3, which must divide the number of ranks, 2. See --nproc.\n"


@pytest.mark.exhaustive
def test_two_nodes_train_together(make_config, tmp_path):
    together, alone = (make_config(output_dir=str(tmp_path / name), train={"lr": 1e-4}, **FULL) for name in "ab")
    with ExitStack() as stack:
        for job in [stack.enter_context(running(together, launcher=launcher)) for launcher in nodes(2)]:
            job.expect(0)
    train(alone)
    assert_same_run(together, alone)


@pytest.mark.parametrize(
    ("victim", "fate", "ranks_each"),
    [
        slow_case(1, signal.SIGKILL, 1),
        exhaustive_case(0, signal.SIGKILL, 1),
        slow_case(1, signal.SIGSTOP, 1),
        exhaustive_case(1, signal.SIGSTOP, 2),
    ],
)
def test_when_a_rank_dies_or_hangs_the_other_node_exits(make_config, victim, fate, ranks_each):
    config = make_config(train={"steps": 10000}, parallel={"timeout": 8})
    with running(config, ranks=2 * ranks_each, nodes=2) as job:
        job.wait_until(lambda: "step     2/" in job.output)
        os.kill(job.workers()[victim * ranks_each], fate)
        other_node = slice(ranks_each) if victim else slice(ranks_each, None)
        assert "Another rank has died, or has not answered" in job.expect(1, timeout=90, ranks=other_node)


class FailsLater(Lottery):
    """Fails from its third batch on, on every rank."""

    resets = 0

    def reset(self, *, seed, options):
        FailsLater.resets += 1
        assert FailsLater.resets <= 12
        return super().reset(seed=seed, options=options)


def break_rank_1s_engine_in_its_third_batch():
    play, batches = Driver.play, itertools.count(1)
    if os.environ["RANK"] == "1":
        Driver.play = lambda *arguments: torch.empty(2**60) if next(batches) == 3 else play(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "prepare", "message"),
    [
        ("tests.distributed.test_ranks:FailsLater", None, "12 of 12 episodes failed"),
        ("tests.support.synthetic:Lottery", break_rank_1s_engine_in_its_third_batch, "error on rank 1: Out of memory"),
    ],
    ids=["the task", "one engine"],
)
def test_a_rollout_that_fails_saves_on_every_rank(make_config, tmp_path, task, prepare, message):
    config = make_config(env={"name": task}, train={"steps": 3})
    assert message in run(config, ranks=2, prepare=prepare, status=1)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000002"]
    assert len(train(make_config(env={"name": task}, train={"steps": 2}), resume=True)) == 2


@pytest.mark.slow
def test_ranks_start_from_a_checkpoint(make_config, tmp_path):
    train(first := make_config(output_dir=str(tmp_path / "first")))
    config = make_config(model={"name": str(tmp_path / "first/checkpoints/step_000002")}, train={"steps": 1, "lr": 0})
    run(config, ranks=2)
    torch.testing.assert_close(results(config)[1], results(first)[1], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGHUP, exhaustive_case(signal.SIGTERM)])
@pytest.mark.usefixtures("heeding_hang_ups")
def test_a_signal_to_the_launcher_saves_on_every_rank_and_the_resumed_run_is_identical(make_config, tmp_path, number):
    stopped, whole = (make_config(output_dir=str(tmp_path / name), train={"steps": 12}) for name in "ab")
    with running(stopped, "--nproc", "2", launcher=PYTHON) as job:
        job.wait_until(lambda: "step  2/" in job.output)
        job.process.send_signal(number)
        assert "Add --resume" in job.expect(128 + number)
    assert "Traceback" not in job.output
    step = read_lines(tmp_path / "a/metrics.jsonl")[-1]["step"]
    assert [path.name for path in (tmp_path / "a/checkpoints").iterdir()] == [f"step_{step:06d}"]
    run(stopped, "--resume", ranks=2)
    run(whole, ranks=2)
    assert_identical(stopped, whole)


@pytest.mark.exhaustive
def test_under_nohup_the_launcher_and_its_ranks_go_on(make_config):
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with running(make_config(train={"steps": 12}), "--nproc", "2", launcher=PYTHON) as job:
        signal.signal(signal.SIGHUP, handler)
        job.wait_until(lambda: "step  2/" in job.output)
        for pid in (job.process.pid, *job.workers()):
            os.kill(pid, signal.SIGHUP)
        assert "Done." in job.expect(0)


class Stuck(Lottery):
    def step(self, action):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # so that one Ctrl-C cannot cut it short
        print("stuck", flush=True)
        time.sleep(600)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signals", "status"),
    [([signal.SIGKILL], -9), exhaustive_case([signal.SIGINT] * 2, 130)],
    ids=["killed", "Ctrl-C twice"],
)
def test_a_launcher_that_is_ended_at_once_takes_its_ranks_along(make_config, signals, status):
    with running(
        make_config(env={"name": "tests.distributed.test_ranks:Stuck"}), "--nproc", "2", launcher=PYTHON
    ) as job:
        job.wait_until(lambda: "stuck" in job.output)
        ranks = job.workers()
        for number in signals:
            job.process.send_signal(number)
            time.sleep(0.1)
        job.expect(status, timeout=25)
        deadline = time.monotonic() + 10
        while any(map(is_alive, ranks)) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert len(ranks) == 2
        assert not any(map(is_alive, ranks))


@pytest.mark.parametrize("changes", [slow_case({}), slow_case({"lora": {"rank": 3, "export": "merged"}})])
def test_with_a_teacher_two_ranks_train_as_one_does_and_resume(make_config, tmp_path, changes):
    teacher = {"name": save_model(tmp_path / "teacher", random_model("llama", seed=1, hidden_size=48, vocab_size=400))}
    settings = FULL | changes | {"teacher": teacher, "algorithm": {"kl_coef": 0.1, "kl_estimator": "exact"}}

    def config(name, steps):
        train = {"steps": steps, "lr": 1e-4, "token_budget": 48, "mini_batch": 5}
        return make_config(output_dir=str(tmp_path / name), train=train, **settings)

    train(config("alone", 4))
    run(config("mixed", 2), ranks=2)
    train(config("mixed", 4), resume=True)
    assert_same_run(config("mixed", 4), config("alone", 4))
