import copy
import random
from collections import Counter

import numpy as np
import pytest

from fastragen.envs.frozen_lake import FrozenLake
from fastragen.envs.grids import MOVES
from fastragen.envs.navigate import Navigate
from fastragen.envs.sokoban import Sokoban
from tests.support.experts import sokoban_plan
from tests.support.helpers import start

TASKS = [Navigate, Sokoban, FrozenLake]


def moves_to_solve(env, limit):
    """Breadth-first, through `step` alone."""
    frontier, seen = [env], set()
    for depth in range(1, limit + 1):
        states, frontier = frontier, []
        for state, move in ((copy.deepcopy(state), move) for state in states for move in MOVES):
            observation, _, terminated, _, info = state.step(move)
            if info["success"]:
                return depth
            if not terminated and observation not in seen:
                seen.add(observation)
                frontier.append(state)
    return None


@pytest.mark.parametrize("task", TASKS)
def test_a_seed_fixes_the_episode_without_global_random_state(task):
    def story(seed):
        env = task()
        return [env.reset(seed=seed, options={"split": "train"}), *(env.step(move) for move in [*MOVES] * 3)]

    before = random.getstate(), np.random.get_state()[1].tolist()
    assert story(5) == story(5)
    assert len({str(story(seed)) for seed in range(20)}) > 15
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize(
    ("env", "identity"),
    [
        (Navigate(), lambda env: (env.position, env.goal)),
        (Navigate(size=2, distance=1), lambda env: (env.position, env.goal)),
        (Sokoban(size=5), Sokoban._observe),
        (FrozenLake(size=3), FrozenLake._observe),
    ],
)
def test_validation_tasks_never_occur_in_training(env, identity):
    train, val = ({identity(start(env, seed, split)) for seed in range(200)} for split in ("train", "val"))
    assert len(val) > 1
    assert not train & val


@pytest.mark.parametrize(
    ("env", "limit", "seeds"),
    [(Navigate(), 2, 20), (Sokoban(), 10, 20), (Sokoban(7, 2, 8), 8, 3), (FrozenLake(success_rate=1), 16, 8)],
)
def test_every_task_can_be_solved(env, limit, seeds):
    assert all(moves_to_solve(start(env, seed), limit) for seed in range(seeds))


@pytest.mark.parametrize("task", TASKS)
def test_an_invalid_action_changes_nothing(task):
    env = task()
    before, _ = env.reset(seed=1, options={"split": "train"})
    observation, reward, terminated, _, info = env.step("jump")
    assert (observation.endswith(before), reward, terminated, info["invalid"]) == (True, 0, False, True)


def test_the_quickstarts_validation_tasks_are_distinct():
    assert len({(env.position, env.goal) for env in (start(Navigate(), seed, "val") for seed in range(64))}) == 64


@pytest.mark.parametrize(
    ("moves", "total"), [(["down", " Left"], 1), (["down", "up"], 0), (["down"], 0.25), (["up", "up"], -0.25)]
)
def test_navigate_rewards(moves, total):
    env = start(Navigate())
    env.position, env.goal = (1, 1), (2, 0)
    assert env._observe() == "You are at B2. Goal: down and left."
    assert sum(env.step(move)[1] for move in moves) == total


def test_sokoban_rules():
    env = start(Sokoban(size=7, boxes=2))
    env.floor = {(1, column) for column in range(1, 6)} | {(2, column) for column in range(1, 6)}
    env.player, env.boxes, env.targets = (1, 1), {(1, 2), (2, 3)}, {(1, 3), (2, 4)}
    assert env._observe().splitlines()[1:3] == ["#PXO__#", "#__XO_#"]
    solver, blocked = copy.deepcopy(env), copy.deepcopy(env)
    assert [env.step(move)[1] for move in ("up", "right", "right", "right", "right")] == [-0.1, 0.9, -1.1, -0.1, -0.1]
    assert (env.player, env.boxes) == ((1, 4), {(1, 5), (2, 3)})
    assert [solver.step(move)[1:3] for move in ("right", "down", "right")] == [
        (0.9, False),
        (-0.1, False),
        (10.9, True),
    ]
    blocked.boxes = {(1, 2), (1, 3)}
    blocked.step("right")
    assert (blocked.player, blocked.boxes) == ((1, 1), {(1, 2), (1, 3)})


@pytest.mark.parametrize("task", [Sokoban, FrozenLake])
def test_views(task):
    grid, coordinates, both = (start(task(view=view))._observe() for view in ("grid", "coordinates", "both"))
    assert "You:" not in grid
    assert "_" not in coordinates
    assert both.startswith(f"{grid}\n{coordinates.splitlines()[0]}")


def test_the_lake_slips_at_the_given_rate():
    outcomes = Counter()
    for seed in range(300):
        env = start(FrozenLake(success_rate=0.7), seed)
        row, column = env.player
        env.step("down" if row == 0 else "up")
        outcomes[env.player == (1 if row == 0 else 2, column)] += 1
    assert outcomes[True] / 300 == pytest.approx(0.7, abs=0.08)


@pytest.mark.slow
def test_an_expert_solves_a_thousand_sokoban_puzzles_and_a_wrong_plan_does_not():
    for seed in range(1000):
        plan = sokoban_plan(start(Sokoban(view="grid"), seed)._observe())
        wrong = [*plan[:-1], next(move for move in MOVES if move != plan[-1])]
        for moves, solved in ((plan, True), (wrong, False)):
            env = start(Sokoban(), seed)
            steps = [env.step(move) for move in moves]
            assert (len(moves) <= 10, steps[-1][4]["success"]) == (True, solved)
            assert sum(step[1] for step in steps) == pytest.approx(11 * solved - 0.1 * len(moves))


@pytest.mark.parametrize("task", TASKS)
def test_a_drawing_tells_apart_what_the_text_does_and_no_more(task):
    pairs = set()
    for seed in range(60):
        seen, told = start(task(view="image"), seed), start(task(), seed)
        for move in random.Random(seed).choices(list(MOVES), k=4):
            (image, *outcome), (text, *expected) = seen.step(move), told.step(move)
            assert outcome == expected
            if outcome[1]:
                break
            pairs.add((image.tobytes(), (told.position, told.goal) if task is Navigate else text))
    assert len({image for image, _ in pairs}) == len({text for _, text in pairs}) == len(pairs) > 60
