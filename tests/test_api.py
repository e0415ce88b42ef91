"""`fastragen.train` and `fastragen.evaluate`, as a script or a notebook calls them."""

import asyncio
import logging
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import is_progress_bar_enabled

import fastragen
from fastragen.cli.program import main
from fastragen.errors import RunError, UserError
from tests.support.helpers import read_lines, write_rows
from tests.support.synthetic import Lottery


@pytest.fixture
def values(make_config):
    """The usual small config, as a dict."""
    return make_config().model_dump(exclude_defaults=True)


def untimed(rows):
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]


def test_a_dict_with_a_local_class_trains_as_the_command_does(values, tmp_path):
    class Local(Lottery):
        def __init__(self, lock):
            assert lock is shared
            super().__init__()

    shared = threading.Lock()  # it cannot be copied
    run = fastragen.train(values | {"env": {"name": Local, "lock": shared}, "output_dir": tmp_path / "objects"})
    assert run.metrics == read_lines(tmp_path / "objects/metrics.jsonl")
    assert (run.model_dir, run.reason) == (tmp_path / "objects/model", "Done")
    AutoModelForCausalLM.from_pretrained(run.model_dir)

    saved = tmp_path / "objects/config.yaml"
    assert main(["train", str(saved), f"env={{name: {values['env']['name']}}}", f"output_dir={tmp_path / 'cli'}"]) == 0
    assert untimed(read_lines(tmp_path / "cli/metrics.jsonl")) == untimed(run.metrics)
    assert main(["report", str(run.output_dir)]) == 0
    with pytest.raises(UserError, match=r"env\.name was given as a Python object, .*Local"):
        fastragen.train(saved, resume=True)
    longer = fastragen.train(saved, resume=True, overrides={"env": {"name": Local, "lock": shared}, "train.steps": 3})
    assert longer.metrics[:2] == run.metrics
    assert len(longer.metrics) == 3


def test_a_preset_with_overrides_and_a_lambda_for_the_reward(tiny_model, tmp_path):
    rows = write_rows(tmp_path, [{"question": f"{number}?"} for number in range(20)])
    env = {"name": "dataset", "data": Path(rows), "reward": lambda answer, row: len(answer) % 2}
    overrides = {"model.name": tiny_model, "env": env, "output_dir": tmp_path / "run", "eval": {"episodes": 2}}
    summary = fastragen.evaluate("frozen_lake", 2, overrides=overrides | {"rollout": {"think": False, "max_tokens": 3}})
    episodes = read_lines(Path(summary["folder"]) / "episodes.jsonl")
    assert (summary["tasks"], summary["samples"], len(episodes)) == (2, 2, 4)
    answers = [action for episode in episodes for turn in episode["turns"] for action in turn["actions"]]
    assert summary["success"] == sum(len(answer) % 2 for answer in answers) / 4 > 0


def state_of_the_process():
    loggers = [logging.getLogger(name) for name in (None, "fastragen", "transformers")]
    return (
        [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)],
        (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist(), random.getstate()),
        (torch.distributed.is_initialized(), is_progress_bar_enabled(), dict(os.environ)),
    )


def test_runs_inside_an_event_loop_leave_the_process_as_it_was(values, tmp_path, capfd):
    class Waiting(Lottery):
        async def step(self, action):
            await asyncio.sleep(0)
            return super().step(action)

    values |= {"env": {"name": Waiting}, "parallel": {"cpu_offload": True}}  # which needs a process group
    fastragen.evaluate(values)  # importing torch's parts sets some variables

    async def notebook():
        before = state_of_the_process()
        runs = [fastragen.train(values | {"output_dir": tmp_path / name}) for name in "ab"]
        with pytest.raises(UserError, match="already holds a run"):
            fastragen.train(values | {"output_dir": tmp_path / "a"})
        assert state_of_the_process() == before
        return runs

    with torch.no_grad():
        first, second = asyncio.run(notebook())
    assert first.metrics[-1]["train/reward"] == second.metrics[-1]["train/reward"]
    assert first.metrics[-1]["train/grad_norm"] > 0
    assert "%|" not in capfd.readouterr().err


def test_a_programs_own_process_group_is_used_and_kept(values):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert len(fastragen.train(values | {"parallel": {"cpu_offload": True}}).metrics) == 2
        torch.distributed.barrier()
    finally:
        torch.distributed.destroy_process_group()


def test_a_callback_sees_each_step_and_can_end_the_run(values):
    seen = []

    def watch(metrics, episodes):
        seen.append((metrics["step"], "val/success" in metrics))
        assert metrics["train/reward"] == pytest.approx(np.mean([episode.total_reward for episode in episodes]))
        return metrics["step"] == 3

    overrides = {"train.steps": 9, "eval.every": 2}
    run = fastragen.train(values, overrides=overrides, callback=watch)
    assert seen == [(1, False), (2, True), (3, False)]
    assert (run.reason, run.metrics[-1]["step"], "val/success" in run.metrics[-1]) == (
        "Stopped by the callback",
        3,
        True,
    )
    assert fastragen.train(values, resume=True, overrides=overrides | {"train.steps": 4}).metrics[-1]["step"] == 4


@pytest.mark.parametrize("is_ctrl_c", [False, True])
def test_a_failing_callback_or_ctrl_c_saves_the_run_and_raises(is_ctrl_c, values):
    def stop(metrics, episodes):
        return signal.raise_signal(signal.SIGINT) if is_ctrl_c else metrics["no such key"]

    with pytest.raises(KeyboardInterrupt if is_ctrl_c else RunError) as caught:
        fastragen.train(values, callback=stop)
    assert is_ctrl_c or "stop) raised KeyError: 'no such key'" in str(caught.value)
    assert (Path(values["output_dir"]) / "checkpoints/step_000001").is_dir()
    assert [row["step"] for row in fastragen.train(values, resume=True).metrics] == [1, 2]


def test_a_file_that_is_edited_between_two_runs_is_read_again(values, tmp_path):
    file = tmp_path / "task.py"
    source = "class Task:\n def reset(self, *, seed, options): return 'Go.', {{'metrics': {{'edit': {}}}}}\n"
    for edit in (1, 2):
        file.write_text(source.format(edit) + " def step(self, action): return '', 0, True, False, {}")
        assert fastragen.evaluate(values | {"env": {"name": f"{file}:Task"}})["val/metrics/edit"] == edit


def test_a_tasks_own_metrics_are_logged(values, caplog):
    class Counting(Lottery):
        turns = 0

        def step(self, action):
            self.turns += 1
            own = {"turns": self.turns, "is_even": np.bool_(self.seed % 2 == 0), "name": "text", "gone": np.nan}
            return "", 0.0, False, False, {"metrics": own | ({"rare": 7} if self.seed % 3 == 0 else {})}

    episodes = []
    run = fastragen.train(values | {"env": {"name": Counting}}, callback=lambda _, own: episodes.append(own))
    acted = [episode for episode in episodes[0] if any(turn.actions for turn in episode.turns)]
    assert {key: value for key, value in run.metrics[0].items() if "metrics/" in key} == {
        "train/metrics/turns": np.mean([sum(bool(turn.actions) for turn in episode.turns) for episode in acted]),
        "train/metrics/is_even": np.mean([episode.seed % 2 == 0 for episode in acted]),
        "train/metrics/rare": 7,
    }
    assert caplog.text.count('info["metrics"]') == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"config": 3}, TypeError, "a dict, a path or a preset"),
        ({"config": "quickstart", "resume": {"seed": 1}}, TypeError, "go in overrides"),
        ({"config": "quickstart", "overrides": ["seed=1"]}, TypeError, "overrides must be a dict"),
        ({"config": "quickstart", "overrides": {"train.step": 1}}, UserError, "Did you mean 'steps'"),
        ({"config": "quickstart", "overrides": {"env.name": Lottery()}}, UserError, "a function or a class"),
        ({"config": "quickstart", "overrides": {"env.name": print}}, UserError, "print must be a class"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(arguments, error, message):
    with pytest.raises(error, match=message):
        fastragen.train(**arguments)
