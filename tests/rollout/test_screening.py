"""Screening on tasks whose success rates are known. tests/test_screening.py has it in the whole loop."""

import json
from collections import Counter
from statistics import fmean

import pytest
from pydantic import ValidationError

from fastragen.episode import by_group
from fastragen.rollout import batch
from fastragen.rollout.screening.memory import Memory
from fastragen.rollout.screening.source import completed
from fastragen.rollout.summary import summarize
from tests.support.screening import Coins, Dice, Run, beta_rate
from tests.support.tiers import exhaustive_case, slow_case


def outline(episodes):
    return [(episode.group, episode.seed, episode.pilot, episode.total_reward) for episode in episodes]


@pytest.mark.parametrize(
    ("env", "after", "steps", "goal"),
    [
        exhaustive_case({}, 0, 150, 1.3, id="never recur"),
        slow_case({"count": 128}, 48, 64, 1.8, id="after three epochs"),
        exhaustive_case({"count": 128, "scale": 30.0, "noise": 0.003}, 48, 64, 1.8, id="dense rewards"),
    ],
)
def test_more_reward_variance_is_trained_on_for_each_episode_played(env, after, steps, goal):
    screened, plain = (Run(env, screen=screen).variance_for_each_episode(steps, after) for screen in (True, False))
    assert screened >= goal * plain


def test_the_first_promising_groups_are_completed_and_all_is_counted():
    played = (run := Run()).step()
    groups = by_group(played)
    varied = [group for group, own in groups.items() if len({episode.total_reward for episode in own[:4]}) > 1]
    assert list(groups) == list(range(len(groups)))
    assert {group: len(own) for group, own in groups.items()} == {g: 16 if g in varied[:8] else 4 for g in groups}
    assert run.played.metrics == {
        "screen/usual_tasks": 8,
        "screen/completed": 8,
        "screen/skipped": 0,
        "screen/episodes_avoided": 12 * (len(groups) - 8),
    }


@pytest.mark.slow
def test_the_order_in_which_episodes_end_changes_nothing():
    runs = [Run({"count": 48}, Dice(20, timing), {"max_active": active}) for timing, active in ((0, 128), (1, 7))]
    for _ in range(8):
        assert outline(runs[0].step()) == outline(runs[1].step())


def test_groups_are_completed_while_other_pilots_still_run():
    class OneSlow(Dice):
        def submit(self, key, request):
            super().submit(key, request)
            if key == 0:
                self.running[key] = 50, self.running[key][1]

    run = Run({"rate": lambda _: 0.5}, engine := OneSlow())
    run.step()
    assert engine.batches[0] == 32
    assert engine.batches[1] > 48
    assert run.driver.costs.take()["decoding_steps"] == len(engine.batches) >= 50


@pytest.mark.slow
def test_what_is_logged_is_a_part_of_what_the_unscreened_run_plays():
    """Most tasks here are never solved, so the completed groups alone would show several times the success."""
    env = {"count": 64, "rate": lambda task: 0.5 * (task % 5 == 0)}
    screened, plain = Run(env), Run(env, screen=False)
    for _ in range(12):
        played = screened.step()
        sample = screened.played.fair_sample
        counts = Counter(episode.group for episode in played if episode.pilot)
        expected = [
            e for group, own in by_group(plain.step()).items() for e in own[: counts[group]] * (4 // counts[group])
        ]
        assert [(e.seed, e.tokens) for e in sample] == [(e.seed, e.tokens) for e in expected]
        metrics = summarize(played, "train", sample)
        assert metrics["train/success"] == fmean(episode.success for episode in expected)
        assert metrics["train/episodes"] == len(played)
    assert set(counts.values()) == {2, 4}
    assert fmean(episode.success for episode in completed(played)) > 2 * metrics["train/success"]


@pytest.mark.slow
def test_a_hopeless_task_is_skipped_and_is_found_once_it_can_be_learnt():
    rates = {task: 0.5 * (task < 12) for task in range(48)}
    run = Run({"count": 48, "rate": lambda task: rates[task]})

    def plays(steps):
        return Counter(episode.seed % 48 for _ in range(steps) for episode in run.step())

    plays(6)
    before = plays(6)
    assert run.skipped > 50
    assert all(2 <= before[task] <= 12 for task in range(12, 48))
    rates.update({task: 0.5 if task >= 36 else 1.0 for task in range(48)})
    plays(18)
    after = plays(6)
    assert sum(after[task] for task in range(36, 48)) > 5 * sum(after[task] for task in range(12))


def test_the_scale_of_rewards_changes_no_choice():
    runs = [Run({"count": 48, "scale": scale, "noise": 0.01}) for scale in (1.0, 1024.0)]
    for _ in range(5):
        first, second = ([(episode.seed, episode.pilot) for episode in run.step()] for run in runs)
        assert first == second


def test_when_every_variance_falls_groups_are_still_completed():
    run = Run({"rate": lambda _: 0.5})
    run.step()
    run.state["tasks"][""]["recent"] = [1e6]
    assert len(by_group(completed(run.step()))) == 8


def test_when_nothing_varies_the_candidates_end_at_their_bound():
    played = Run({"rate": lambda _: 0}, candidates=3).step()
    assert (len(played), completed(played)) == (3 * 8 * 4, [])


def test_a_mixtures_candidates_keep_its_weights_and_each_task_its_own_scale():
    tasks = {"large": {"name": Coins, "scale": 100.0}, "small": {"name": Coins}}
    run = Run({"name": "mixture", "tasks": tasks, "weights": {"small": 3}})
    played = [episode for _ in range(12) for episode in run.step()]
    for are_pilots, tolerance in ((True, 0.03), (False, 0.12)):
        assert fmean(e.task == "small" for e in played if e.pilot == are_pilots) == pytest.approx(0.75, abs=tolerance)


def test_the_memory_is_json_and_is_dropped_with_its_data():
    run = Run({"count": 48})
    run.step()
    chances = [run.source.memory.chance("", seed) for seed in range(48)]
    assert min(chances) == 0.05
    for count, expected in ((48, chances), (49, [1.0] * 48)):
        memory = Memory(Run({"count": count}).driver.tasks, json.loads(json.dumps(run.state)))
        assert [memory.chance("", seed) for seed in range(48)] == expected


def test_a_function_that_compares_a_group_scores_the_pilots_and_then_the_whole():
    sizes = []

    def share_of_the_group(prompts, completions, **_):
        sizes.append(len(completions))
        return [number / len(completions) for number in range(len(completions))]

    played = Run({"rate": lambda _: 0, "reward": share_of_the_group}).step()
    assert sizes == [4] * 8 + [16] * 8
    assert [episode.total_reward for episode in played] == [number / 16 for number in range(16)] * 8


@pytest.mark.parametrize("error", [ValueError, ConnectionError])
def test_pilots_that_keep_failing_are_kept_and_their_places_filled(error, monkeypatch):
    monkeypatch.setattr(batch, "PAUSE", 0)

    def rate(task):
        if task % 4 == 0:
            raise error("no answer")
        return 0.5

    played = Run({"rate": rate}).step()
    assert all(("no answer" in (episode.error or "")) == (episode.seed % 4 == 0) for episode in played)
    assert [episode.error for episode in completed(played)] == [None] * 128
    assert any(episode.error for episode in played)


class Server:
    """It goes down after some calls, and comes back once the driver has paused ten times."""

    def __init__(self, monkeypatch, after, error, pauses=10):
        self.calls, self.after, self.error, self.pauses = 0, after, error, pauses
        monkeypatch.setattr(batch.time, "sleep", self.pause)

    def pause(self, _):
        self.pauses -= 1

    def call(self):
        self.calls += 1
        if self.calls > self.after and self.pauses > 0:
            raise self.error


@pytest.mark.slow
@pytest.mark.parametrize("after", [10, 40, 60])
def test_an_outage_changes_nothing(monkeypatch, after):
    server = Server(monkeypatch, after, ConnectionResetError)
    assert outline(Run({"rate": lambda task: server.call() or beta_rate(task)}).step()) == outline(Run().step())


def test_nor_does_an_outage_of_a_function_that_scores_groups(monkeypatch):
    server = Server(monkeypatch, 2, ConnectionRefusedError)

    def judge(prompts, completions, **_):
        return server.call() or [0.0] * len(completions)

    assert outline(Run({"reward": judge}).step()) == outline(Run().step())


def test_a_server_that_stays_down_is_waited_for_once(monkeypatch):
    server = Server(monkeypatch, 0, ConnectionRefusedError, pauses=10**9)
    played = Run({"rate": lambda _: server.call()}, rollout={"outage_wait": 0.01}).step()
    assert sum(episode.error is not None for episode in played) == len(played) == 32


@pytest.mark.slow
def test_a_small_data_set_of_hard_tasks_is_not_starved():
    run = Run({"count": 48, "rate": lambda _: 0.03})
    steps = [run.step() for _ in range(16)]
    assert [sum(episode.pilot for episode in played) for played in steps[8:]] == [128] * 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pilots": 16}, "a group has only 16"),
        ({"keep": "smallest"}, "leaves out the groups"),
        ({"screen": False, "pilots": 3}, "no effect without filter.screen"),
    ],
)
def test_settings_that_make_no_sense(options, message):
    with pytest.raises(ValidationError, match=message):
        Run(**options)
