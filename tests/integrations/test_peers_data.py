"""verl's and TRL's data and reward functions train as they are."""

import pytest

from fastragen.config.schema import EnvConfig
from fastragen.envs.task.registry import load_task
from tests.support.chat import END, EachItsOwn, play_chat
from tests.support.helpers import read_lines, require, write_rows
from tests.support.jobs import run
from tests.support.peers_rewards import assert_rewarded_as_by_the_peer, trl_env, verl_env
from tests.support.training import assert_really_trained

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("peer", ["verl", "trl"])
def test_training(peer, ranks, make_config, data, tmp_path):
    require(peer, "test-peers")
    env = verl_env(data) if peer == "verl" else trl_env(tmp_path)
    config = make_config(env=env, rollout={"max_tokens": 16, "think_budget": None}, collapse={"every": 1})
    run(config, ranks=ranks)
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert_really_trained(config, rows)
    assert rows[-1]["collapse_first_turn_sample/samples"] == 4
    episodes = assert_rewarded_as_by_the_peer(config, peer)
    assert len({episode["engine"] for episode in episodes}) == ranks
    if peer == "trl":  # three groups on two ranks, and none is split
        assert len({(episode["group"], episode["engine"]) for episode in episodes}) == 3


@pytest.mark.parametrize(
    "scorer", ["verl.utils.reward_score:default_compute_score", "verl.utils.reward_score.gsm8k:compute_score"]
)
def test_verls_scorers_by_their_import_paths(scorer, data):
    require("verl", "test-peers")
    env = verl_env(data) | {"reward": scorer}
    (game := load_task(EnvConfig(**env)).make()).reset(seed=0, options={})
    truth = game.row["reward_model"]["ground_truth"]
    episodes = play_chat(EachItsOwn([f"So.\n#### {truth}{END}"], [f"{truth}{END}"]), env, groups=(0, 0))
    assert [(episode.total_reward, episode.success) for episode in episodes] == [(1, True), (0, False)]


def test_trls_rewards_by_their_import_paths(tmp_path):
    require("trl", "test-peers")
    rows = [
        {"prompt": [{"role": "user", "content": f"Half of {n}, over {n}?"}], "solution": r"$\frac12$"} for n in range(9)
    ]
    reward = ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward"]
    replies = [r"<think>so</think>\boxed{0.5}", r"\boxed{0.5}", r"<think>so</think>\boxed{2}"]
    env = {"name": "dataset", "data": write_rows(tmp_path, rows), "reward": reward}
    episodes = play_chat(EachItsOwn(*([reply + END] for reply in replies)), env, groups=(0, 0, 0))
    assert [(*episode.rewards.values(), episode.success) for episode in episodes] == [
        (1, 1, True),
        (1, 0, True),
        (0, 1, False),
    ]
    assert "answer_parsed" in episodes[0].notes
