"""The learning rate over a run, and a run's length in epochs."""

from collections import Counter

import pytest
import torch
from transformers import get_scheduler

import fastragen
from fastragen.config.schema import TrainConfig
from fastragen.errors import UserError
from fastragen.update.optimizer import lr_factor
from tests.support.helpers import write_rows
from tests.support.synthetic import Lottery


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("linear", "linear"), ("cosine", "cosine"), ("cosine", "cosine_with_min_lr")]
)
def test_the_decay_is_that_of_transformers(ours, theirs, warmup):
    floor = {"min_lr_rate": 0.1} if "min" in theirs else {}
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (expected,) = get_scheduler(theirs, optimizer, warmup, 10, floor).lr_lambdas
    config = TrainConfig(lr_schedule=ours, lr_warmup=warmup, lr_floor=floor.get("min_lr_rate", 0))
    factors = [lr_factor(step, 10, config) for step in range(1, 11)]
    assert factors[:warmup] == [1 / 3, 2 / 3, 1][:warmup]  # theirs wastes a first step at 0
    assert factors[warmup:] == pytest.approx([expected(step) for step in range(warmup, 10)])


def test_each_model_decays_over_its_own_steps(make_config):
    train = {"steps": 4, "lr": 1e-3, "lr_schedule": "linear"}
    rows = fastragen.train(
        make_config(algorithm={"name": "ppo"}, critic={"warmup": 2, "lr": 4e-3}, train=train)
    ).metrics
    assert [row["critic/lr"] for row in rows] == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])
    assert [row["train/lr"] for row in rows[2:]] == pytest.approx([1e-3, 5e-4])


@pytest.mark.slow
def test_epochs_go_over_each_question_as_often(make_config, tmp_path, capsys):
    rows = write_rows(tmp_path, [{"question": f"{number}?"} for number in range(10)])
    config = make_config(
        env={"name": "dataset", "data": rows, "reward": lambda answer, _: len(answer)}, train={"epochs": 2}
    )
    seen = Counter()
    run = fastragen.train(config, callback=lambda _, episodes: seen.update(e.turns[0].observation for e in episodes))
    assert (len(run.metrics), list(seen.values())) == (6, [2 * 4] * 9)
    assert "9 training and 1 validation tasks; 6 steps of 3, which is 2 epochs" in capsys.readouterr().out
    assert len(fastragen.train(config, resume=True, overrides={"train.epochs": 3}).metrics) == 9
    assert len(fastragen.train(config, resume=True, overrides={"train.steps": 10}).metrics) == 10


def test_an_algorithm_that_resamples_ends_with_its_epochs(make_config):
    class Flat(Lottery):
        task_counts = {"train": 12}  # noqa: RUF012

        def step(self, action):
            return "", 0.0, True, False, {}

    algorithm = {"name": "dapo", "max_resamples": 1}
    config = make_config(env={"name": Flat}, algorithm=algorithm, rollout={"invalid_penalty": 0}, train={"epochs": 1})
    assert [row["rollout/groups_played"] for row in fastragen.train(config).metrics] == [6, 6]


def test_epochs_need_a_fixed_set_of_tasks_and_no_steps(make_config):
    with pytest.raises(UserError, match="Lottery does not say how many"):
        fastragen.train(make_config(train={"epochs": 1}))
    with pytest.raises(UserError, match=r"Give that or train\.steps"):
        fastragen.train(make_config(), overrides={"train.epochs": 1, "train.steps": 5})
