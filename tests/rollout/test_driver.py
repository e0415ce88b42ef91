import asyncio
import signal
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from fastragen.config.schema import RolloutConfig
from fastragen.errors import RunError, UserError
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.runtime import time_limits
from fastragen.rollout.summary import explain_no_actions, summarize, usable_episodes
from tests.support.scripted import CHAT, GOOD, Adder, ScriptedEngine, play, spelled

END = CHAT.tokenizer.eos_token_id


def test_each_turn_is_trained_on_the_ids_and_context_it_was_sampled_with():
    engine = ScriptedEngine(GOOD + "never said")
    (episode,) = play(engine)
    assert spelled(GOOD) != CHAT.tokenizer.encode(GOOD)
    assert [episode.tokens[i] for i in episode.sampled] == spelled(GOOD) * 2
    assert [episode.tokens[: turn.start] for turn in episode.turns] == [r.prompt for r in engine.requests[0]]
    assert [CHAT.decode(episode.tokens[turn.start : turn.reasoning_end]) for turn in episode.turns] == ["go", "go"]
    assert [turn.observation for turn in episode.turns] == ["start </think><answer>9</answer>", "got 2"]
    assert (episode.total_reward, episode.turns[-1].end) == (6, len(episode.tokens))


def test_a_sampled_end_token_carries_loss_and_an_inserted_one_does_not():
    (episode,) = play(ScriptedEngine([*spelled("ab"), END], "cut off", "cut off"), max_turns=3, max_tokens=3)
    assert [episode.tokens[i] for i in episode.sampled] == [*spelled("ab"), END, *spelled("cutcut")]
    assert CHAT.decode(episode.tokens).count("<|im_end|>\n<|im_start|>user\nYour reply held no answer.\nstart") == 2
    assert "<|im_end|><|im_end|>" not in CHAT.decode(episode.tokens)
    assert episode.total_reward == -0.3  # the answer in the observation is not the model's


@pytest.mark.parametrize(
    ("replies", "text", "sampled"),
    [
        (["long thought", "123456"], "long</think><answer>12</answer>", "long12"),
        (["a</th", "7</answer>"], "a</think><answer>7</answer>", "a</t7<"),
    ],
)
def test_the_think_budget_closes_the_tags_without_loss(replies, text, sampled):
    (episode,) = play(ScriptedEngine(*replies), max_turns=1, think_budget=4, max_tokens=6)
    assert episode.turns[0].reply == text
    assert CHAT.decode([episode.tokens[i] for i in episode.sampled]) == sampled
    assert len(episode.logprobs) == len(episode.sampled)
    assert not episode.turns[0].invalid


def test_a_closing_tag_that_straddles_the_budget_ends_the_turn():
    (episode,) = play(ScriptedEngine(GOOD, GOOD[-4:] + "more"), max_turns=1, think_budget=len(GOOD) - 4)
    assert episode.turns[0].reply == GOOD


@pytest.mark.parametrize(
    "reply",
    [
        "The form is <answer>x</answer>, so 7.</think><answer>7</answer>",
        "</answer></think> It ends in </answer>. <answer>7</answer>",
    ],
)
def test_a_tag_that_is_only_mentioned_does_not_end_the_reply(reply):
    (episode,) = play(ScriptedEngine(reply + "never said"), max_turns=1)
    assert (episode.turns[0].reply, episode.total_reward) == (reply, 7)


@pytest.mark.parametrize("answer", ["72", "72</ans"])
@pytest.mark.parametrize(
    ("reasoning", "settings", "reward"),
    [("", {"think": False}, 72), ("so</think><answer>", {"think_budget": 18}, 72), ("so</think><answer>", {}, -0.1)],
)
def test_an_answer_scores_the_same_if_the_model_ends_it_as_if_it_is_cut_off(answer, reasoning, settings, reward):
    for ending in ([END], []):
        rest = spelled(answer) + ending
        replies = [reasoning, rest] if "think_budget" in settings else [spelled(reasoning) + rest]
        (episode,) = play(ScriptedEngine(*replies), max_turns=1, max_tokens=len(reasoning) + len(rest), **settings)
        assert episode.total_reward == reward


@pytest.mark.parametrize(
    ("answer", "rewards", "turns", "success"),
    [
        ("x || y", [0, 0, -0.1], 2, False),
        ("x || 3", [0, 3, -0.1], 2, False),
        ("0 || 5", [0], 1, True),
        ("1||1||1", [1, 1], 2, False),
    ],
)
def test_rewards_and_penalties(answer, rewards, turns, success):
    (episode,) = play(ScriptedEngine(f"</think><answer>{answer}</answer>"))
    assert (episode.turns[0].rewards, len(episode.turns), episode.success) == (rewards, turns, success)


@pytest.mark.parametrize("budget", [None, 2])
def test_a_history_that_outgrows_the_context_ends_and_is_counted(budget):
    engine = ScriptedEngine(GOOD) if budget is None else ScriptedEngine("go", "1</answer>")
    (whole,) = play(engine, think_budget=budget)
    for context in range(whole.turns[0].start + 1, len(whole.tokens)):
        engine.requests.clear()
        (episode,) = play(engine, context=context, think_budget=budget)
        assert len(episode.tokens) <= context
        assert summarize(usable_episodes([episode]), "x")["x/out_of_context"] == 1
    with pytest.raises(UserError, match="No first prompt fits"):
        usable_episodes(play(engine, context=5))


def faulty(fault):
    class Faulty(Adder):
        def step(self, action):
            return fault() if self.seed == 1 else super().step(action)

    return Faulty


def swallows_errors_and_hangs():
    try:
        time.sleep(5)
    except Exception:
        return "", 0, True, False, {}


def raises(error):
    raise error


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (swallows_errors_and_hangs, "did not return within"),
        (lambda: ("", float("nan"), False, False, {}), "finite number"),
        (lambda: ("", 1e200, False, False, {}), "within ±1e+30"),
        (lambda: raises(asyncio.CancelledError), "CancelledError"),
        (lambda: raises(GeneratorExit), "GeneratorExit"),
        (lambda: ("", 0, False, False, {"success": "false"}), "info['success'] as a bool"),
        (lambda: ("", 0, False, False, {"success": np.float32("nan")}), "info['success'] as a bool"),
        (lambda: ("", 0, False, False, {"invalid": [False]}), "info['invalid'] as a bool"),
        (lambda: ("", 0, float("nan"), False, {}), "terminated as a bool"),
        (lambda: ("", 0, False, {}), "must return (observation, reward, terminated"),
        (lambda: (None, 0, False, False, {}), "text as the observation"),
    ],
)
def test_a_failed_environment_is_left_out_and_counted(fault, cause, blocking):
    handler = signal.getsignal(signal.SIGALRM)
    episodes = play(ScriptedEngine(GOOD), faulty(fault), 3, blocking=blocking, env_timeout=0.5)
    assert cause in episodes[1].error
    assert usable_episodes(episodes) == [episodes[0], episodes[2]]
    assert {"x/reward": 6, "x/failed_episodes": 1}.items() <= summarize(episodes, "x").items()
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)) == (handler, (0, 0))


def makes_up_a_result():
    with suppress(BaseException):
        time.sleep(60)
    return "", 0, True, False, {}


def retries_for_ever():
    while True:
        try:  # noqa: SIM105
            time.sleep(60)
        except BaseException:
            pass


def retries_what_retries():
    while True:
        with suppress(BaseException):
            retries_for_ever()


@pytest.mark.parametrize("fault", [makes_up_a_result, retries_for_ever, retries_what_retries])
def test_a_task_that_catches_every_exception_is_still_cut_short(fault, monkeypatch):
    monkeypatch.setattr(time_limits, "_PATIENCE", 0.05)
    hooks = sys.gettrace(), sys.getprofile()
    episodes = play(ScriptedEngine(GOOD), faulty(fault), 3, env_timeout=0.3)
    assert [episode.usable for episode in episodes] == [True, False, True]
    assert "did not return within" in episodes[1].error
    assert (sys.gettrace(), sys.getprofile(), sys.exception()) == (*hooks, None)


def test_a_step_that_returns_late_is_dropped(caplog):
    is_closing, has_returned, closed = threading.Event(), threading.Event(), []

    class Late(Adder):
        def step(self, action):
            is_closing.wait(20)
            has_returned.set()
            return "", 5, True, False, {"success": True}

        def close(self):
            is_closing.set()
            has_returned.wait(20)
            time.sleep(0.1)
            closed.append(True)

    (episode,) = play(ScriptedEngine(GOOD), Late, blocking=True, env_timeout=1)
    assert "did not return within" in episode.error
    assert (closed, episode.turns[0].rewards, episode.success) == ([True], [], False)


@pytest.mark.parametrize("turn", [0, 1])
def test_a_huge_observation_ends_its_episode_without_being_encoded(turn, monkeypatch, caplog):
    huge, lengths, encode = "goal " * 2_000_000, [], CHAT.tokenizer.encode

    class Verbose(Adder):
        def reset(self, *, seed, options):
            return "start" if turn else huge, {}

        def step(self, action):
            return huge, 1, False, False, {}

    monkeypatch.setattr(
        CHAT.tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    episodes = play(ScriptedEngine(GOOD), Verbose, 2, context=1000)
    assert [(len(episode.turns), episode.out_of_context) for episode in episodes] == [(turn, True)] * 2
    assert max(lengths) < 20_000
    assert caplog.text.count("10,000,000 characters") == 1


def test_a_long_text_of_long_tokens_is_not_taken_for_too_long():
    text = " reasoning" * 5000
    tokens = len(CHAT.tokenizer.encode(text))
    assert len(text) > 8 * (tokens + 64)
    assert (CHAT.is_longer_than(text, tokens), CHAT.is_longer_than(text, tokens // 4)) == (False, True)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [("on and on and on", "2 of the 2 replies were cut off"), ([*spelled("It is 4."), END], "as in 'It is 4.")],
)
def test_a_batch_without_any_answer_is_explained(reply, cause):
    reply_format = Formats(CHAT.tokenizer, RolloutConfig())
    episodes = play(ScriptedEngine(reply), max_tokens=10)
    assert cause in explain_no_actions(episodes, reply_format)
    assert explain_no_actions(episodes + play(ScriptedEngine(GOOD)), reply_format) is None


def test_the_run_stops_if_most_episodes_fail():
    class Broken(Adder):
        def reset(self, *, seed, options):
            return super().reset(seed=seed, options=options) if seed == 0 else {}["database"]

    with pytest.raises(RunError, match=r"(?s)2 of 3 episodes failed.*KeyError: 'database'"):
        usable_episodes(play(ScriptedEngine(GOOD), Broken, 3))


@pytest.mark.parametrize("blocking", [False, True])
def test_only_blocking_environments_leave_the_main_thread(blocking):
    on_main = set()

    class Watcher(Adder):
        def step(self, action):
            on_main.add(threading.current_thread() is threading.main_thread())
            return super().step(action)

    play(ScriptedEngine(GOOD), Watcher, 2, blocking=blocking)
    assert on_main == {not blocking}


def test_coroutines_run_together_on_one_loop_and_a_hung_one_is_cancelled():
    together, cancelled = asyncio.Barrier(3), threading.Event()

    class Waiting(Adder):
        async def reset(self, *, seed, options):
            await together.wait()
            return super().reset(seed=seed, options=options)

        async def step(self, action):
            try:
                await asyncio.sleep(60 * (self.seed == 1))
            except asyncio.CancelledError:
                cancelled.set()
                raise
            return super().step(action)

    episodes = play(ScriptedEngine(GOOD), Waiting, 3, blocking=True, env_timeout=1)
    assert [episode.total_reward for episode in episodes] == [6, 0, 6]
    assert "rollout.env_timeout" in episodes[1].error
    assert cancelled.wait(20)


def test_an_episode_goes_on_while_another_waits_on_its_environment():
    finished = threading.Event()

    class Slow(Adder):
        def step(self, action):
            assert self.seed != 0 or finished.wait(20)
            return super().step(action)

        def close(self):
            if self.seed == 2:
                finished.set()

    episodes = play(ScriptedEngine(GOOD), Slow, 3, blocking=True, max_active=2)
    assert [(episode.error, episode.total_reward) for episode in episodes] == [(None, 6)] * 3
