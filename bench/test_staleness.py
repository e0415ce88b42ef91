"""Runs whose batches start early, beside the same runs without: `pytest bench/test_staleness.py -m ''`."""

import asyncio
import math
import random
import statistics
import time
from dataclasses import replace
from functools import partial

import openai
import pytest

from fastragen.config.schema import Config
from tests.support.agents import client_of
from tests.support.stale import broken_off, saved_episodes, what_was_played
from tests.support.synthetic import Lottery, random_model, save_model
from tests.support.training import make_trainer

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "initializer_range": 0.02}
PROMPTS, GROUP_SIZE, TOKENS = 8, 4, 24
SLOW_CALL = 4.0  # seconds, in one task of four


class WithATool(Lottery):
    """Two turns, with a call between them."""

    blocking = True

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def reset(self, *, seed, options):
        self.wait = self.seconds * (seed % 4 == 0)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        time.sleep(self.wait)
        self.wait = 0
        return super().step(action)


async def agent(row, endpoint, seconds, connections):
    client = client_of(endpoint, openai.AsyncOpenAI, http_client=connections)
    messages = [{"role": "user", "content": f"Task {row['seed']}."}]
    for turn in range(2):
        reply = (await client.chat.completions.create(model=endpoint.model, messages=messages)).choices[0].message
        messages += [reply, {"role": "user", "content": "Go on."}]
        await asyncio.sleep(seconds * (turn == 0 and row["seed"] % 4 == 0))
    return len(reply.content or "") % 3


def env_of(kind, seconds):
    if kind == "built-in":
        return {"name": WithATool, "seconds": seconds}
    return {"name": "agent", "run": partial(agent, seconds=seconds, connections=openai.DefaultAsyncHttpxClient())}


@pytest.fixture
def run(tmp_path):
    model, count = save_model(tmp_path / "model", random_model(**SHAPE)), iter(range(1000))

    def run(env, staleness, steps, lr=1e-4, prepare=bool, **rollout):
        """Return the seconds of all steps, their rows and the config."""
        rollout = {"prompts": PROMPTS, "group_size": GROUP_SIZE, "max_turns": 2, "max_tokens": TOKENS} | rollout
        if env["name"] != "agent":
            rollout = {"think_budget": TOKENS - 4} | rollout
        config = Config(
            model={"name": model},
            env=env,
            rollout=rollout | {"staleness": staleness},
            train={"steps": steps, "lr": lr},
            eval={"every": 0},
            checkpoint={"every": 0},
            output_dir=str(tmp_path / f"run{next(count)}"),
        )
        trainer = make_trainer(config)
        prepare(trainer)
        rows = trainer.run()
        return sum(row["time/step"] for row in rows), rows, config

    return run


def mean(rows, key):
    return statistics.fmean(row.get(key, 0) for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["built-in", "agent"])
def test_a_quarter_of_the_tasks_are_slow(run, kind, note):
    run(env_of(kind, 0), 0, 1)
    (plain, plain_rows, _), (stale, rows, _) = (run(env_of(kind, SLOW_CALL), own, 20) for own in (0, 4))
    note(
        f"{kind}, a call of {SLOW_CALL:g} s in a quarter of the tasks, 20 steps: {plain:.1f} s at staleness 0, of "
        f"which {20 * mean(plain_rows, 'time/environment'):.1f} waiting, and {stale:.1f} s at 4: {plain / stale:.2f}×. "
        f"Tokens are {mean(rows, 'rollout/staleness'):.1f} steps old"
    )


@pytest.mark.parametrize("kind", ["built-in", "agent"])
def test_no_task_is_slow(run, kind, note):
    run(env_of(kind, 0), 0, 1)
    rounds = [[run(env_of(kind, 0), own, 10) for own in (0, 4)] for _ in range(5)]
    plain, stale = (statistics.median(own[0] for own in side) for side in zip(*rounds, strict=True))
    ages = statistics.fmean(mean(pair[1][1], "rollout/staleness") for pair in rounds)
    note(
        f"{kind}, no slow task, median of 5 runs of 10 steps: {plain:.2f} s at staleness 0 and {stale:.2f} s at 4, "
        f"{stale / plain:.3f}× the time. Tokens are {ages:.2f} steps old"
    )


def with_log_normal_lengths(trainer, sigma):
    """End each reply at a length that its seed fixes, around a median of 24 tokens."""
    submit = trainer.parts.engine.submit

    def limited(key, request):
        length = math.ceil(random.Random(request.seed).lognormvariate(math.log(24), sigma))
        submit(key, replace(request, end_tokens=frozenset(), is_complete=lambda tokens: len(tokens) >= length))

    trainer.parts.engine.submit = limited


@pytest.mark.parametrize("sigma", [0.5, 1.0])
def test_log_normal_lengths(run, sigma, note):
    """At a learning rate of 0, so that both sample the same episodes."""
    options = {"group_size": 16, "max_turns": 1, "max_tokens": 600, "think_budget": None, "drafts": 0}
    prepare = partial(with_log_normal_lengths, sigma=sigma)
    runs = [run({"name": Lottery}, own, 12, lr=0, prepare=prepare, **options) for own in (0, 4)]
    plain, stale = (mean(rows, "time/decoding_steps") / mean(rows, "tokens/rollout_sampled") for _, rows, _ in runs)
    config = runs[1][2]
    differing = sum(a != b for a, b in zip(what_was_played(runs[0][2]), what_was_played(config), strict=True))
    note(
        f"log-normal lengths, sigma {sigma}: {plain / stale:.2f}× fewer decoding steps for each token at staleness 4, "
        f"in {runs[1][0] / runs[0][0]:.2f}× the time. Tokens are {mean(runs[1][1], 'rollout/staleness'):.2f} steps "
        f"old. Of {len(saved_episodes(config))} episodes, {len(broken_off(config))} spanned an update and "
        f"{differing} differ"
    )
    assert plain / stale >= 1.5
