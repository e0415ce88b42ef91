"""Whole runs in which batches start early. tests/rollout/test_lookahead.py has the timing, on a scripted engine."""

import copy
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import torch
from pydantic import ValidationError

from fastragen.collapse.alarm import FIRST_TURN, TRAJECTORY
from fastragen.episode import Episode
from fastragen.errors import RunError
from fastragen.rollout.lookahead import LookaheadSource
from fastragen.rollout.runtime.generation import Generation
from fastragen.update.agreement import Gap, check_agreement
from tests.support.families import make_model
from tests.support.helpers import assert_same_gradients, read_lines, take_gradients
from tests.support.jobs import run, running
from tests.support.reference import sequence_logprobs
from tests.support.stale import broken_off, saved_episodes, start_early, what_was_played
from tests.support.synthetic import save_model
from tests.support.tiers import slow_case
from tests.support.training import make_trainer, train

SLOW = "tests.support.stale:Slow"


@pytest.fixture
def early(monkeypatch):
    start_early(monkeypatch.setattr)


@pytest.fixture
def pair(make_config, tmp_path):
    """The configs of a run without staleness and one with, at a learning rate of 0."""

    def make(staleness=2, rollout=None, **changes):
        changes = {"train": {"steps": 4, "lr": 0}, "eval": {"every": 2}, "collapse": {"every": 2}} | changes
        return [
            make_config(rollout={"staleness": own} | (rollout or {}), output_dir=str(tmp_path / f"s{own}"), **changes)
            for own in (0, staleness)
        ]

    return make


def assert_the_same_episodes(plain, stale):
    assert what_was_played(stale) == what_was_played(plain)
    assert what_was_played(stale, "val") == what_was_played(plain, "val")
    for own, expected in zip(saved_episodes(stale), saved_episodes(plain), strict=True):
        assert own["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
    rows, expected_rows = (read_lines(f"{config.output_dir}/metrics.jsonl") for config in (stale, plain))
    assert max(row.get("rollout/max_staleness", 0) for row in rows) > 0
    for row, expected in zip(rows, expected_rows, strict=True):
        keys = [key for key in expected if not key.startswith(("time/", "tokens/")) and not key.endswith("_gap")]
        keys = [key for key in keys if "zscore" not in key and not key.endswith("/seconds")]
        assert {key: row[key] for key in keys} == pytest.approx({key: expected[key] for key in keys}, abs=2e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        slow_case({"rollout": {"drafts": 3, "max_active": 5}}),
        slow_case({"rollout": {"context_turns": 1, "max_turns": 3}, "lora": {"rank": 2}}),
        slow_case({"algorithm": {"name": "ppo", "kl_coef": 0.1, "kl_in": "reward"}, "critic": {"lr": 0}}),
        slow_case({"rollout": {"format": "chat", "think_budget": None}, "algorithm": {"loss": "gspo"}}),
    ],
)
def test_at_a_rate_of_0_each_step_has_the_episodes_and_the_metrics_of_a_plain_run(pair, early, changes):
    plain, stale = pair(**changes)
    for config in (plain, stale):
        train(config)
    assert_the_same_episodes(plain, stale)
    assert broken_off(stale) and not broken_off(plain)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba"])
def test_a_reply_goes_on_in_recurrent_and_unshared_models(pair, early, tmp_path, family):
    plain, stale = pair(model={"name": save_model(tmp_path / "model", make_model(family))})
    for config in (plain, stale):
        train(config)
    assert_the_same_episodes(plain, stale)


def weights_by_version(trainer):
    """Return a list that gets a copy of the model before each step's update."""
    models, update = [], trainer.learner.update

    def copying(*arguments):
        models.append(copy.deepcopy(trainer.parts.policy.decoder.model))
        return update(*arguments)

    trainer.learner.update = copying
    return models


def test_each_token_has_the_log_prob_of_the_weights_that_sampled_it(make_config, early):
    config = make_config(
        rollout={"staleness": 2}, train={"steps": 4, "lr": 1e-2}, eval={"every": 2}, algorithm={"correction": "masked"}
    )
    batches = []
    trainer = make_trainer(config)
    trainer.callback = lambda _, episodes: batches.append(episodes)
    models = weights_by_version(trainer)
    rows = trainer.run()[1:]
    for step, (row, episodes) in enumerate(zip(rows, batches, strict=True), 1):
        for episode in episodes:
            scores = torch.stack([sequence_logprobs(model, episode.tokens, episode.sampled)[0] for model in models])
            expected = scores[episode.token_versions, range(len(episode.sampled))]
            assert episode.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert episode.turns[0].versions[0] == episode.token_versions[0] >= step - 3
            assert episode.turns[-1].versions[1] == episode.token_versions[-1] <= step - 1
        ages = [step - 1 - version for episode in episodes for version in episode.token_versions]
        assert row["rollout/staleness"] == pytest.approx(fmean(ages))
        assert row["rollout/stale_tokens"] == pytest.approx(fmean(map(bool, ages)))
        assert row["rollout/max_staleness"] == max(ages)
        assert row.get("rollout/logprob_gap", 0) < 1e-4
    assert broken_off(config) and max(row["train/corrected_tokens"] for row in rows) > 0
    for episode in saved_episodes(config, "val"):
        assert all(turn["versions"] == [episode["step"]] * 2 for turn in episode["turns"])


def test_mi_is_of_reasonings_that_the_scoring_weights_sampled(make_config, early):
    """Nearly greedy, a reasoning is its own weights' likeliest. At this rate, that differs from step to step."""
    rollout = {"staleness": 2, "temperature": 0.01, "think_budget": 5}
    changes = {"collapse": {"every": 1}, "filter": {"strategy": "none"}, "algorithm": {"entropy_coef": 1}}
    config = make_config(rollout=rollout, train={"steps": 3, "lr": 0.05}, **changes)
    rows = train(config)
    assert rows[-1]["rollout/stale_tokens"] > 0.3
    for scope in (FIRST_TURN, TRAJECTORY):
        (matrix,) = read_lines(f"{config.output_dir}/mi/{scope}_000003.json")
        assert min(scores[source] for scores, source in zip(matrix["scores"], matrix["source"], strict=True)) > -8


def test_a_failed_sync_is_caught_in_a_step_that_has_no_fresh_token(make_config, monkeypatch):
    """Step 2's batch is played in step 1, and so all that its engine samples is for step 3."""
    trainer = make_trainer(make_config(rollout={"staleness": 1}, train={"steps": 3}))
    norm = trainer.parts.policy.decoder.model.model.norm.weight.data
    monkeypatch.setattr(LookaheadSource, "_lead", lambda _: 1)

    @contextmanager
    def weights():
        norm.mul_(trainer.record.progress.step + 1)
        yield
        norm.div_(trainer.record.progress.step + 1)

    trainer.parts.engine.weights = weights
    with pytest.raises(RunError, match="At step 2 the engine's log-probs differ"):
        trainer.run()
    assert {tuple(turn["versions"]) for episode in saved_episodes(trainer.config) for turn in episode["turns"]} == {
        (0, 0)
    }


def test_one_badly_rounded_token_of_a_stale_step_does_not_stop_the_run():
    assert check_agreement([Gap(Episode(0, 0), 0.5, 1)], 0.2, 1, may_be_few=True) == {"rollout/logprob_gap": 0.5}
    for gap, may_be_few in ((Gap(Episode(0, 0), 0.5, 1), False), (Gap(Episode(0, 0), 0.21, 8), True)):
        with pytest.raises(RunError, match="log-probs differ"):
            check_agreement([gap], 0.2, 1, may_be_few)


@pytest.mark.parametrize("correction", ["auto", "capped", "truncated", "masked", "none"])
def test_the_corrected_gradient(make_config, correction):
    algorithm = {"importance_cap": 2} if correction == "capped" else {"correction": correction}
    algorithm |= {"entropy_coef": 0, "kl_coef": 0.3, "aggregation": "token-mean"}
    trainer = make_trainer(make_config(rollout={"staleness": 1}, algorithm=algorithm))
    model, tokens = trainer.parts.policy.decoder.model, list(range(5, 12))
    logprobs, _ = sequence_logprobs(model, tokens, range(1, 7))
    now = logprobs.detach().exp()
    then = now / torch.tensor([1, 0.4, 0.8, 3, 6, 1])
    then[-1] = 0.5
    advantages, reference = torch.tensor([1, 1, -1, 1, -1, -1.0]), logprobs.detach() - 0.5
    truncated = [1, 0.4, 0.8, 2, 2, now[-1] / 0.5]
    weights, share = {
        "truncated": (truncated, 2 / 6),
        "masked": ([1, 0, 0.8, 3, 0, 0], 3 / 6),
        "auto": ([1, 0.4, 0.8, 3, 6, 0], 1 / 6),
        "capped": ([1, 0.4, 0.8, 2, 2, 0], 3 / 6),
        "none": ([1] * 6, None),
    }[correction]
    kl = (reference - logprobs).exp() - 1 - (reference - logprobs)
    kl = kl if correction == "none" else kl * torch.tensor(truncated)
    (-advantages * torch.tensor(weights) * logprobs + 0.3 * kl).mean().backward()
    expected = take_gradients(model)

    batch = trainer.learner.prepare([Episode(0, 0, tokens, list(range(1, 7)), then.log().tolist())])
    batch.advantages, batch.reference_logprobs = advantages, reference
    report = trainer.learner.accumulate_gradients(batch).report
    assert_same_gradients(take_gradients(model), expected, 1e-4)
    assert report.get("corrected_tokens") == pytest.approx(share)


@pytest.mark.parametrize("changes", [{"filter": {"screen": True, "pilots": 2}}, {"algorithm": {"name": "dapo"}}])
def test_what_chooses_its_tasks_by_rewards_is_refused(make_config, changes):
    with pytest.raises(ValidationError, match="depend on the rewards of the steps before"):
        make_config(rollout={"staleness": 1}, **changes)


def test_each_batch_has_its_places_unless_they_are_given(make_config):
    given = {}, {"staleness": 4}, {"staleness": "2"}, {"staleness": 2.0}, {"staleness": 4, "max_active": 16}
    assert [make_config(rollout=own).rollout.max_active for own in given] == [128, 640, 384, 384, 16]


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.2, 0])
def test_two_ranks(pair, seconds):
    plain, stale = pair(env={"name": SLOW, "seconds": seconds})
    train(plain)
    run(stale, ranks=2, prepare=None if seconds else start_early)
    assert_the_same_episodes(plain, stale)


def breaking_rank_1():
    if os.environ["RANK"] == "1":
        Generation.step = lambda _: 1 / 0


@pytest.mark.slow
def test_a_rank_that_fails_takes_the_others_with_it(make_config):
    output = run(make_config(rollout={"staleness": 2}), ranks=2, prepare=breaking_rank_1, status=1)
    assert "Rank 1 failed with ZeroDivisionError" in output


@pytest.mark.slow
@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 1), (signal.SIGKILL, 1), (signal.SIGTERM, 2)])
def test_a_run_that_is_ended_with_batches_in_flight_resumes(pair, tmp_path, number, ranks):
    (open_tasks := tmp_path / "open").mkdir()
    env = {"name": SLOW, "folder": str(open_tasks)}
    plain, stale = pair(3, env=env, train={"steps": 7, "lr": 0}, checkpoint={"every": 1, "background": False})
    train(plain.changed(env={"seconds": 0}))
    with running(stale, ranks=ranks) as job:
        job.wait_until(lambda: "step 3/7" in job.output and any(open_tasks.iterdir()))
        os.kill(job.workers()[-1], number)
        job.expect(-number if number == signal.SIGKILL else 128 + number)
    assert number == signal.SIGKILL or not any(open_tasks.iterdir())
    run(stale, "--resume", ranks=ranks)
    assert_the_same_episodes(plain, stale)


AGENT = """
import json, os, sys, time, urllib.request
seed = json.load(sys.stdin)["seed"]
open(f"{sys.argv[1]}/{os.getpid()}", "w").close()
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": f"Task {seed}."}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
time.sleep(1.5 * (seed % 2))
print(len(reply) % 3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_agent_outlives_a_run_that_has_batches_in_flight(pair, tmp_path, number):
    (started := tmp_path / "started").mkdir()
    (agent := tmp_path / "agent.py").write_text(AGENT)
    env = {"name": "agent", "command": [sys.executable, "-I", "-S", str(agent), str(started)]}
    rollout = {"prompts": 2, "group_size": 2, "think_budget": None}
    changes = {"train": {"steps": 6, "lr": 0}, "eval": {"every": 0}, "checkpoint": {"every": 1, "background": False}}
    plain, stale = pair(env=env, rollout=rollout, **changes)

    def agents():
        return [pid for file in started.iterdir() if is_alive(pid := int(file.name))]

    with running(stale) as job:
        job.wait_until(lambda: "step 2/6" in job.output and len(agents()) > 2)
        left = list(map(psutil.Process, agents()))
        os.kill(job.workers()[0], number)
        job.expect(-number if number == signal.SIGKILL else 128 + number)
    psutil.wait_procs(left, 0.5)
    assert not agents()
    run(stale, "--resume")
    train(plain)
    assert_the_same_episodes(plain, stale)


def is_alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"
