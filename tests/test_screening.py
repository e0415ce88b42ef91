"""Screening in the whole loop. tests/rollout/test_screening.py has what it chooses."""

import zlib
from statistics import fmean

import pytest

from fastragen.cli.program import main
from fastragen.distributed.world import World
from fastragen.errors import UserError
from fastragen.startup.preflight import check_ranks
from tests.support.helpers import read_lines
from tests.support.jobs import assert_identical, run
from tests.support.synthetic import Lottery
from tests.support.tiers import exhaustive_case, slow_case, tiered
from tests.support.training import train

ROLLOUT = {"prompts": 4, "group_size": 5}
SCREEN = {"screen": True, "pilots": 2}


class Uneven(Lottery):
    """Of its 24 tasks, two in three earn nothing."""

    def __init__(self, live=8):
        super().__init__()
        self.live = live
        self.task_counts = {"train": 24}

    def reset(self, *, seed, options):
        return super().reset(seed=seed * 7 % 24, options=options)

    def step(self, action):
        reward = float(self.seed < self.live and zlib.crc32(action.encode()) % 2)
        return "", reward, True, False, {"success": reward > 0}


@pytest.fixture
def screened(make_config):
    def make(**changes):
        rollout = ROLLOUT | {"invalid_penalty": 0}
        return make_config(**{"env": {"name": f"{__name__}:Uneven"}, "rollout": rollout, "filter": SCREEN} | changes)

    return make


@pytest.mark.parametrize(
    "algorithm", tiered(["grpo", "ppo", "dapo", "dr_grpo", "rloo"], quick=["grpo"], slow=["ppo", "dapo"])
)
def test_every_episode_is_saved_and_counted_and_only_whole_groups_are_trained_on(screened, algorithm, tmp_path):
    rows = train(
        screened(env={"name": Uneven, "live": 16}, algorithm={"name": algorithm}, collapse={"every": 1, "samples": 64})
    )
    for row in rows:
        episodes = read_lines(tmp_path / f"run/rollouts/train_{row['step']:06d}.jsonl")
        groups = [[e for e in episodes if e["group"] == group] for group in range(row["rollout/groups_played"])]
        assert row["train/episodes"] == len(episodes) == sum(map(len, groups))
        assert row["tokens/rollout_sampled"] == sum(len(episode["sampled"]) for episode in episodes)
        assert row["screen/episodes_avoided"] == 5 * (len(groups) + row["screen/skipped"]) - len(episodes) > 0
        assert {len(group) for group in groups if group[0]["kept"]} == {5}
        usual = [episode for group in groups[:4] for episode in group[:2]]
        assert row["train/success"] == fmean(episode["success"] for episode in usual)
        assert row["collapse_first_turn_sample/samples"] + row["collapse_first_turn_sample/empty_reasoning"] == 8
        assert row["train/updates"] and row["rollout/logprob_gap"] < 1e-4
    assert main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "report.html")]) == 0


def test_a_step_that_completes_nothing_makes_no_update(screened):
    (row,) = train(screened(env={"name": Uneven, "live": 0}, train={"steps": 1}, collapse={"every": 1}))
    assert (row["screen/completed"], row["train/updates"], row["train/episodes"]) == (0, 0, 32)


def test_an_epoch_is_as_long_as_without_it(screened):
    assert len(train(screened(train={"epochs": 0.5}))) == 3


@pytest.mark.parametrize("ranks", [exhaustive_case(1), slow_case(2)])
def test_a_resumed_run_is_identical(screened, tmp_path, ranks):
    whole, parted = (screened(train={"steps": 5}, output_dir=str(tmp_path / name)) for name in ("whole", "parted"))
    run(whole, ranks=ranks)
    run(parted, "train.steps=3", ranks=ranks)
    run(parted, "--resume", ranks=ranks)
    assert_identical(whole, parted)
    assert read_lines(tmp_path / "parted/metrics.jsonl")[3]["screen/skipped"] > 0  # by what it had remembered
    assert len({episode["engine"] for episode in read_lines(tmp_path / "whole/rollouts/train_000005.jsonl")}) == ranks


def test_an_agent(screened):
    rollout = {"prompts": 2, "group_size": 3, "max_turns": 5, "think_budget": None}
    env = {"name": "agent", "run": "tests.support.agents:trimming"}
    (row,) = train(screened(env=env, rollout=rollout, train={"steps": 1}))
    assert (row["screen/completed"], row["train/updates"], row["train/failed_episodes"]) == (2, 1, 0)


def test_each_engine_needs_a_place_in_the_batch(screened):
    world = World()
    world.size = 8
    with pytest.raises(UserError, match="Raise it to 8"):
        check_ranks(screened(), world, "native")
