"""Try a task as the trainer will, and report where it breaks the interface or its seeding."""

import inspect
import logging
import os
import pickle
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastragen.config.schema import EnvConfig
from fastragen.data.messages import Observation, as_messages, pictures_of
from fastragen.envs.adapters.trl import TrlEnvironment
from fastragen.envs.task.awaiting import awaited
from fastragen.envs.task.protocol import LoadedTask, checked_reset, checked_step
from fastragen.envs.task.registry import load_task
from fastragen.envs.task.rewards import TrainerState, Transcript, row_of
from fastragen.envs.task.tool_servers import stopping_servers
from fastragen.envs.task.tools import by_name, offered_tools, typed_call
from fastragen.errors import UserError, first_line

logger = logging.getLogger(__name__)

Story = list[tuple[Any, ...]]

_ODD_ACTIONS = ("1", "up", "not an action", "</answer> é\n{}")  # a model may write anything
_SEEDS = {"train": range(2**24, 2**24 + 8), "val": range(8)}  # as in a run
_TIMEOUT = 60.0


def check_env(task: Any, actions: Sequence[str] = (), options: dict[str, Any] | None = None) -> None:
    """Raise a `ValueError` that lists what is wrong with a task.

    `task` is a class, a function that makes an instance, an instance, or a name as in `env.name`. `options` are its
    arguments. Give some valid `actions`, so that the check reaches the task's rewards and random events. One
    written as `name(argument=1)` calls that tool.
    """
    if isinstance(actions, str) or not all(isinstance(action, str) for action in actions):
        raise TypeError(f"actions must be a list of strings, not {actions!r:.60}")
    recipe = task, options or {}, [*actions, *_ODD_ACTIONS]
    try:
        with stopping_servers():
            problems = list(_problems(*recipe))
    except _Broken as error:
        raise UserError(f"The task is broken: {error}") from error.__cause__
    if problems:
        raise UserError("The task is broken:\n" + "\n".join(f"- {problem}" for problem in problems))


class _Broken(Exception):
    pass


def _problems(task: Any, options: dict[str, Any], actions: list[str]) -> Iterator[str]:
    built = _as_task(task, options)
    _stories(built, actions, count=1)  # loading data may well use global random state
    before = _global_state()
    stories = _stories(built, actions)
    if _global_state() != before:
        yield "It uses global random state, which episodes share. Draw from a random.Random(seed) of its own."
    if difference := _difference(stories, _stories(built, actions)):
        yield f"The seed does not fix the episode, so a group would mix tasks. {difference}"
    elif (elsewhere := _in_another_process(task, options, actions)) and (difference := _difference(stories, elsewhere)):
        yield f"Another process plays the same seed differently, as when hash() or a set's order is used. {difference}"
    if len({repr(story) for story in stories.values()}) == 1:
        logger.warning("Every seed gave the same episode. Pass actions that show how they differ, if they do.")
        return
    for seed in _SEEDS["val"]:
        if stories["val", seed] != _play(built, "train", seed, actions):
            return
    logger.warning('The task ignores options["split"], so validation tasks occur in training if two seeds can agree.')


def _as_task(task: Any, options: dict[str, Any]) -> LoadedTask:
    if isinstance(task, str) or (inspect.isclass(task) and not hasattr(task, "step") and hasattr(task, "reset")):
        return load_task(EnvConfig(name=task, **options))
    if inspect.isclass(task) or (callable(task) and not hasattr(task, "step")):
        return LoadedTask(partial(task, **options), max_actions=1, blocking=False)
    if options:
        raise TypeError("options are for building a task, and this one is built already")
    return LoadedTask(partial(deepcopy, task), max_actions=1, blocking=False)


def _stories(task: LoadedTask, actions: list[str], count: int | None = None) -> dict[tuple[str, int], Story]:
    return {(split, seed): _play(task, split, seed, actions) for split in _SEEDS for seed in _SEEDS[split][:count]}


def _play(task: LoadedTask, split: str, seed: int, actions: list[str]) -> Story:
    """Play an episode, and return all that the trainer would take from it. Each seed starts at another action."""
    doing = "building it"
    try:
        env = task.make()
        if not isinstance(limit := getattr(env, "max_actions", 1), int) or limit < 1:
            raise ValueError(f"max_actions must be 1 or more, not {limit!r}")
        doing = f"reset(seed={seed}, options={{'split': {split!r}}})"
        opening, info = checked_reset(awaited(env.reset(seed=seed, options={"split": split}), _TIMEOUT))
        tools = by_name([*task.tools, *(offered_tools(info) or ())])
        schemas = [tool.schema for tool in tools.values()]
        story: Story = [(opening, info.get("instruction"), schemas)]
        for action in actions[seed % len(actions) :] + actions[: seed % len(actions)]:
            if call := typed_call(action, schemas):
                doing = f"{action}, with seed {seed},"
                output, _ = tools[call.name].run(call.arguments, _TIMEOUT)
                if output.failed:  # a model would be shown this, but these calls are meant to be valid
                    raise RuntimeError(output.text.removeprefix("Error: "))
                story.append((output.text, output.reward, output.ends_episode, output.success))
            else:
                doing = f"step({action!r}), with seed {seed},"
                observation, reward, terminated, truncated, info = checked_step(awaited(env.step(action), _TIMEOUT))
                story.append((observation, float(reward), bool(terminated or truncated), bool(info.get("success"))))
            if story[-1][2]:
                break
        doing = f"showing its images, with seed {seed},"
        for picture in (picture for shown, *_ in story for picture in pictures_of(shown)):
            picture.pixels()
        for function in task.rewards:
            doing = f"the reward {function.name}, for {action!r} with seed {seed},"
            (score,) = function.score([_transcript(env, opening, action)], TrainerState(), _TIMEOUT)
            story.append((function.name, score.value))
        doing = "close()"
        awaited(getattr(env, "close", lambda: None)(), _TIMEOUT)
    except Exception as error:
        raise _Broken(f"{doing} failed with {first_line(error)}") from error
    return story


def _transcript(env: Any, opening: Observation, answer: str) -> Transcript:
    """There is no tokenizer here, so the answer's bytes stand in for its token ids."""
    completion = [{"role": "assistant", "content": answer}]
    environment = env.environment if isinstance(env, TrlEnvironment) else env
    return Transcript(row_of(env), answer, answer, list(answer.encode()), as_messages(opening), completion, environment)


def _difference(first: dict[tuple[str, int], Story], second: dict[tuple[str, int], Story]) -> str | None:
    for (split, seed), story in first.items():
        for one, other in zip(story, second[split, seed], strict=False):
            if one != other:
                return f"Seed {seed} gave {one!r:.150}, and then {other!r:.150}."
    return None


def _global_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _in_another_process(*recipe: Any) -> dict[tuple[str, int], Story] | None:
    """Play the episodes again in a new process.

    Ranks and resumed runs are other processes, in which strings hash differently.
    """
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "recipe"
        try:
            file.write_bytes(pickle.dumps(recipe))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            reason = first_line(error)
        else:
            hashing = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
            variables = os.environ | {"PYTHONHASHSEED": hashing, "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-c", f"import {__name__} as check; check._replay()", str(file)]
            result = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
            if result.returncode == 0:
                return pickle.loads(file.read_bytes())
            reason = result.stderr.strip().rpartition("\n")[2]
    logger.warning("The task was not tried in another process (%s). For that, pass its name: file.py:Class.", reason)
    return None


def _replay() -> None:
    file = Path(sys.argv[1])
    task, options, actions = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps(_stories(_as_task(task, options), actions)))
