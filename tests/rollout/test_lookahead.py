"""When batches start, what goes on during an update, and deadlines. The engine is scripted, and nothing is trained."""

import itertools
import logging
import re
import signal
import threading
import time
from collections import Counter
from contextlib import closing, nullcontext

import openai
import pytest

from fastragen.config.schema import Config
from fastragen.distributed.signals import StopRequest
from fastragen.distributed.world import World
from fastragen.engines.protocol import Begun, Completion
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.registry import load_task
from fastragen.envs.task.rewards import TrainerState
from fastragen.rollout.collector import Collector
from fastragen.rollout.driver import Driver
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.lookahead import LookaheadSource
from fastragen.rollout.runtime import scheduler
from fastragen.rollout.source import PlainSource
from fastragen.rollout.summary import Notices
from tests.support.agents import client_of
from tests.support.chat import TOKENIZER
from tests.support.scripted import GOOD, ScriptedEngine, play
from tests.support.training import train

ANSWER = TOKENIZER.encode("</think><answer>1</answer>")


class Talker:
    """Says `length(request)` tokens and then an answer. A step takes one tick of the source's clock."""

    awake, tokens_computed = staticmethod(nullcontext), 0

    def __init__(self, length=lambda _: 3):
        self.length, self.running, self.steps = length, {}, 0

    def submit(self, key, request):
        self.running[key] = request, list(request.begun.tokens)

    def step(self):
        self.steps += 1
        finished = []
        for key, (request, tokens) in list(self.running.items()):
            tokens.append(100)
            if len(tokens) >= self.length(request):
                del self.running[key]
                finished.append((key, Completion(tokens + ANSWER, [-1.0] * len(tokens + ANSWER), "complete")))
        return finished

    def unfinished(self):
        running, self.running = self.running, {}
        return {key: Begun(tokens, [-1.0] * len(tokens)) for key, (_, tokens) in running.items()}


class Loop:
    """Plays steps as the trainer does."""

    def __init__(self, env, engine=None, steps=100, **rollout):
        rollout = {"prompts": 4, "group_size": 2, "max_turns": 1, "staleness": 2} | rollout
        env = env if isinstance(env, dict) else {"name": env}
        self.config = config = Config(model={"name": "-"}, env=env, rollout=rollout, train={"steps": steps})
        mixture, formats = Mixture(config.env), Formats(TOKENIZER, config.rollout)
        self.driver = Driver(engine or Talker(), formats, mixture.each(load_task), config.rollout, 1000)
        collector = Collector(self.driver, mixture, config, World(), StopRequest())
        self.source = (LookaheadSource if config.rollout.staleness else PlainSource)(collector, config)
        self.first_seed = collector.training_task(0, 0).seed
        self.steps = 0
        self.close = self.driver.close

    def step(self):
        self.driver.trainer_state = TrainerState(self.steps, self.config.train.steps)
        self.steps += 1
        return self.source.play(self.steps, (self.steps - 1) * self.config.rollout.prompts)

    def start_ahead(self, count=1):
        self.source._lead = lambda: count


class Plain:
    def reset(self, *, seed, options):
        self.seed = seed
        return "Go.", {}

    def step(self, action):
        return "", 1.0, True, False, {}


def task(step=lambda seed: None, blocking=True, turns=1):
    """A task that calls `step` with its seed, and counts its open instances."""

    class Task(Plain):
        open, most_open = Counter(), 0

        def reset(self, *, seed, options):
            self.turns = turns
            Task.open[id(self)] = 1
            Task.most_open = max(Task.most_open, len(Task.open))
            return super().reset(seed=seed, options=options)

        def step(self, action):
            step(self.seed)
            self.turns -= 1
            return "", 1.0, not self.turns, False, {}

        def close(self):
            Task.open.pop(id(self), None)

    Task.blocking = blocking
    return Task


@pytest.fixture
def ticks(monkeypatch):
    monkeypatch.setattr(LookaheadSource, "_clock", property(lambda self: self._driver.engine.steps))


def test_without_a_long_tail_no_batch_starts_early(ticks):
    with closing(Loop(Plain, Talker(lambda request: 30 + request.seed % 15))) as loop:
        assert [loop.step().metrics["rollout/max_staleness"] for _ in range(10)] == [0] * 10


@pytest.mark.parametrize("staleness", [1, 3])
def test_behind_a_long_reply_later_batches_start_one_by_one_up_to_the_limit(ticks, staleness):
    seen = []
    engine = Talker(lambda request: 300 if request.seed == seen[0][1] else 10)
    submit = engine.submit
    engine.submit = lambda key, request: seen.append((engine.steps, request.seed)) or submit(key, request)
    with closing(Loop(Plain, engine, staleness=staleness)) as loop:
        assert max(len(episode.sampled) for episode in loop.step().episodes) > 300
        assert Counter(tick for tick, _ in seen) == {16 * batch: 8 for batch in range(staleness + 1)}
        later = [loop.step().metrics for _ in range(staleness + 2)]
    assert [own["rollout/staleness"] for own in later] == [*range(1, staleness + 1), 0, 0]


@pytest.mark.slow
def test_batches_start_as_early_as_slow_calls_need_and_only_while_they_do(ticks):
    """Every episode is slow, so no batch has a tail."""
    loop = Loop(task(lambda seed: time.sleep(1.0 * (seed < loop.first_seed + 8))))
    ages = []
    with closing(loop):
        for _ in range(10):
            ages.append(loop.step().metrics["rollout/max_staleness"])
            time.sleep(0.2)
    assert ages[:4] == [0, 0, 1, 2] and ages[-1] == 0, ages


def test_no_batch_starts_past_the_last_step():
    seeds = set()
    with closing(Loop(task(seeds.add), steps=2)) as loop:
        loop.start_ahead(2)
        loop.step(), loop.step()
    assert seeds == set(range(loop.first_seed, loop.first_seed + 8))


def test_max_active_holds_for_all_batches_together():
    env = task(lambda seed: time.sleep(0.02 * (seed % 3)))
    with closing(Loop(env, max_active=7, group_size=3)) as loop:
        loop.start_ahead(2)
        for episodes in (loop.step().episodes for _ in range(5)):
            assert len(episodes) == 12 and all(episode.usable for episode in episodes)
    assert env.most_open <= 7 and not env.open


def test_tools_and_reward_functions_go_on_during_an_update_and_see_their_own_step():
    is_updating, scored = threading.Event(), []

    def reward(completions, trainer_state, **_):
        scored.extend([trainer_state.global_step] * len(completions))
        return [1.0] * len(completions)

    env = task(lambda seed: seed < loop.first_seed + 4 or is_updating.wait(10))
    with closing(loop := Loop({"name": env, "reward": reward, "blocking": True})):
        loop.start_ahead()
        loop.step()
        assert scored == [0] * 8
        is_updating.set()
        wait_until(lambda: len(scored) == 16)
        assert scored[8:] == [1] * 8
        assert {episode.total_reward for episode in loop.step().episodes} == {2.0}


def test_a_call_that_needs_the_main_thread_waits_for_it():
    is_updating, threads = threading.Event(), set()

    def reward(answer):
        threads.add(threading.current_thread())
        return 1.0

    env = task(lambda seed: seed < loop.first_seed + 4 or is_updating.wait(10))
    with closing(loop := Loop({"name": env, "reward": reward})):
        loop.start_ahead()
        loop.step()
        is_updating.set()
        time.sleep(0.1)
        assert {episode.total_reward for episode in loop.step().episodes} == {2.0}
    assert threads == {threading.main_thread()}


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
def test_no_time_limit_runs_while_an_episode_waits_for_an_update():
    is_updating = threading.Event()
    env = task(lambda seed: seed < loop.first_seed + 4 or is_updating.wait(10), turns=2)
    with closing(loop := Loop(env, max_turns=2, env_timeout=1, episode_timeout=1)):
        loop.start_ahead()
        loop.step()
        is_updating.set()
        time.sleep(1.2)
        episodes = loop.step().episodes
    assert all([turn.versions for turn in episode.turns] == [[0, 0], [1, 1]] for episode in episodes)
    assert all(episode.usable for episode in episodes)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_an_agents_client_does_not_time_out_during_an_update(stream):
    is_updating = threading.Event()

    def agent(row, endpoint):
        if row["seed"] >= loop.first_seed + 1:
            is_updating.wait(10)
        with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, timeout=1, max_retries=0) as client:
            messages = [{"role": "user", "content": "Go."}]
            reply = client.chat.completions.create(model=endpoint.model, messages=messages, stream=stream)
            if stream:
                return len("".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices))
            return len(reply.choices[0].message.content)

    with closing(loop := Loop({"name": "agent", "run": agent}, prompts=1, max_turns=2, env_timeout=1.5, steps=2)):
        loop.start_ahead()
        first = loop.step().episodes
        is_updating.set()
        time.sleep(2)
        second = loop.step().episodes
    assert [(e.total_reward, e.forfeit, len(e.turns)) for e in second] == [(first[0].total_reward, None, 1)] * 2
    assert first[0].total_reward > 0 and second[0].turns[0].versions == [1, 1]


def test_a_refusal_keeps_its_status_during_an_update():
    is_updating, statuses = threading.Event(), []

    def agent(row, endpoint):
        client = client_of(endpoint)
        client.chat.completions.create(model=endpoint.model, messages=[{"role": "user", "content": "Go."}])
        if row["seed"] >= loop.first_seed + 1 and is_updating.wait(10):
            try:
                client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Go. " * 999}])
            except openai.BadRequestError as error:
                statuses.append(error.code)
        return 1

    with closing(loop := Loop({"name": "agent", "run": agent}, prompts=1, max_turns=2, steps=2)):
        loop.start_ahead()
        loop.step()
        wait_until(lambda: loop.driver.run(lambda: not loop.driver.scheduler.generation.open, StopRequest()) or all(
            sampler._orders for sampler in loop.source._batches[2].rollout.samplers.values()
        ))  # fmt: skip
        is_updating.set()
        wait_until(lambda: len(statuses) == 2)
    assert statuses == ["context_length_exceeded"] * 2


@pytest.mark.parametrize("blocking", [False, True])
def test_an_episode_past_its_deadline_fails_alone_and_its_task_is_closed(blocking):
    is_over = threading.Event()
    env = task(lambda seed: seed % 4 or is_over.wait(30), blocking)
    with closing(Loop(env, staleness=0, episode_timeout=0.3)) as loop:
        episodes = loop.step().episodes
    is_over.set()
    late = "The episode did not end within rollout.episode_timeout (0.3 s)."
    assert [episode.error for episode in episodes] == [None if e.seed % 4 else late for e in episodes]
    assert not env.open


def test_a_deadline_ends_a_reply_in_the_engine():
    engine = ScriptedEngine("x" * 300 + GOOD)
    step = engine.step
    engine.step = lambda: time.sleep(0.01) or step()
    (episode,) = play(engine, episode_timeout=0.1)
    assert "rollout.episode_timeout" in episode.error and not episode.usable
    assert [completion.reason for _, completion in engine.step()] == ["complete"]


def test_a_task_that_is_still_starting_at_its_deadline_is_closed_once_it_has():
    closed = threading.Semaphore(0)

    class Starting(Plain):
        blocking = True

        def reset(self, *, seed, options):
            time.sleep(0.3 * (options["split"] == "train"))
            return super().reset(seed=seed, options=options)

        def close(self):
            closed.release()

    with closing(Loop(Starting, staleness=0, prompts=1, episode_timeout=0.05)) as loop:
        while closed.acquire(blocking=False):
            pass
        assert all(episode.error for episode in loop.step().episodes)
    assert closed.acquire(blocking=False) and closed.acquire(blocking=False)


@pytest.mark.parametrize("limit", ["episode_timeout", "env_timeout"])
def test_a_task_whose_reset_is_cut_short_is_closed(limit):
    class Starting(task(blocking=False)):
        def reset(self, *, seed, options):
            opening = super().reset(seed=seed, options=options)
            time.sleep(0.2)
            return opening

    with closing(Loop(Starting, staleness=0, prompts=1, **{limit: 0.05})) as loop:
        assert all(episode.error for episode in loop.step().episodes)
    assert not Starting.open


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("number", [None, signal.SIGTERM])
def test_only_a_signal_hurries_the_closing_of_tasks_in_flight(monkeypatch, caplog, blocking, number):
    class Closing(task(blocking=blocking)):
        def close(self):
            time.sleep(0.15)
            super().close()

    monkeypatch.setattr(scheduler, "_CLEANUP", 0.03)
    with closing(Loop(Closing, prompts=1)) as loop:
        loop.source._start(1)
        loop.driver.run(lambda: len(loop.driver.scheduler.generation.open) == 2, stop := StopRequest())
        stop.signal = number
    assert bool(Closing.open) == ("took too long to close" in caplog.text) == bool(number)


def test_agents_that_wait_for_the_model_are_given_up_quietly(caplog):
    is_updating = threading.Event()

    def agent(row, endpoint):
        if row["seed"] >= loop.first_seed + 1:
            is_updating.wait(10)
        client_of(endpoint).chat.completions.create(model="m", messages=[{"role": "user", "content": "Go."}])
        return 1

    with closing(loop := Loop({"name": "agent", "run": agent}, prompts=1)):
        loop.start_ahead()
        loop.step()
        is_updating.set()
        wait_until(lambda: len(loop.driver.scheduler.generation.open) == 2)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_an_update_does_not_use_up_the_wait_for_a_server(monkeypatch):
    """The server comes back in the middle of the second attempt, whose other episode then waits for the update."""
    is_updating, attempts = threading.Event(), itertools.count(1)

    class Remote(Plain):
        blocking = True

        def reset(self, *, seed, options):
            if seed > loop.first_seed and is_updating.wait(10) and next(attempts) <= 3:
                raise ConnectionRefusedError
            return super().reset(seed=seed, options=options)

    monkeypatch.setattr("fastragen.rollout.batch.PAUSE", 0.01)
    with closing(loop := Loop(Remote, prompts=1, steps=2, outage_wait=0.4)):
        loop.start_ahead()
        loop.step()
        is_updating.set()
        time.sleep(0.5)
        assert [episode.error for episode in loop.step().episodes] == [None, None]


def test_a_wait_that_a_deadline_ends_is_counted_in_its_own_step():
    is_over = threading.Event()
    env = task(lambda seed: is_over.wait(10 if seed == loop.first_seed else 0.02))
    with closing(loop := Loop(env, staleness=0, episode_timeout=0.4)):
        for is_slow in (True, False):
            loop.step()
            costs = loop.driver.costs.take()
            assert costs["idle:the task"] <= costs["environment"] + 1e-9
            assert not is_slow or costs["idle:the task"] > 0.2
    is_over.set()


def test_a_later_batch_may_add_a_notice_while_those_of_a_step_are_given(monkeypatch):
    notices, said = Notices(), []
    monkeypatch.setattr(
        "fastragen.rollout.summary.logger.warning",
        lambda _, notice: said.append(notice) or notices.once_in_a_batch("second", "b"),
    )
    notices.once_in_a_batch("first", "a")
    notices.end_batch(), notices.end_batch()
    assert said == ["first", "second"]


def judge(answer):
    time.sleep(0.1)
    return 1.0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "rollout", "said"),
    [
        ({"reward": judge}, {}, "the reward judge. It is called in the main loop.* env.blocking=true"),
        ({"name": "tests.support.stale:Slow", "seconds": 1}, {}, "the task. With rollout.staleness=2"),
        ({"name": "tests.support.stale:Slow", "every": 1}, {"max_active": 4}, "the task. .*Raise rollout.max_active"),
        ({}, {}, None),
    ],
)
def test_a_notice_says_what_an_idle_engine_waits_for(make_config, caplog, capsys, env, rollout, said):
    with caplog.at_level(logging.WARNING):
        rows = train(make_config(env=env, rollout=rollout))
    notices = [message for message in caplog.messages if message.startswith("The engine was idle")]
    assert len(notices) == bool(said) and all(re.search(f"mostly waiting for {said}", own) for own in notices)
    generating, waiting = rows[-1]["time/generation"], rows[-1]["time/environment"]
    assert f"generating {generating:.1f}s  waiting {waiting:.1f}s" in capsys.readouterr().out
