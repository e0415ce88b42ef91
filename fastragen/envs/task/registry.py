"""Find the task that a config names, check its options, and load it."""

import inspect
import logging
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

from pydantic import create_model

from fastragen.config.objects import copy_containers, name_of
from fastragen.config.schema import EnvConfig
from fastragen.config.validation import validated
from fastragen.envs.task import common_options
from fastragen.envs.task.awaiting import awaited, is_async
from fastragen.envs.task.data import DataTask
from fastragen.envs.task.imports import import_object
from fastragen.envs.task.protocol import Env, LoadedTask
from fastragen.envs.task.splits import Split
from fastragen.errors import UserError, first_line, suggest

BUILT_IN = {
    "agent": "fastragen.envs.agent.task:Agent",
    "code": "fastragen.envs.code.task:Code",
    "countdown": "fastragen.envs.countdown:Countdown",
    "dataset": "fastragen.envs.dataset:DatasetTask",
    "frozen_lake": "fastragen.envs.frozen_lake:FrozenLake",
    "gymnasium": "fastragen.envs.adapters.gymnasium:Gymnasium",
    "http": "fastragen.envs.adapters.http:Remote",
    "math": "fastragen.envs.math.task:Math",
    "navigate": "fastragen.envs.navigate:Navigate",
    "openenv": "fastragen.envs.adapters.openenv:OpenEnv",
    "reasoning_gym": "fastragen.envs.adapters.reasoning_gym:ReasoningGym",
    "search": "fastragen.envs.search:Search",
    "sokoban": "fastragen.envs.sokoban:Sokoban",
    "trl": "fastragen.envs.adapters.trl:TrlEnvironment",
    "verifiers": "fastragen.envs.adapters.verifiers.task:Verifiers",
    "webshop": "fastragen.envs.webshop.task:WebShop",
}
ENTRY_POINTS = "fastragen.envs"
_WHO_NEEDS_NO_REWARD = "Only training with a teacher can go without, and then not with dapo or screening."
_WITH_FIXED_REWARDS = ("code", "countdown", "frozen_lake", "math", "navigate", "search", "sokoban", "webshop")


def find_task(config: EnvConfig, key: str = "env", needs_a_reward: bool = True) -> Callable[[], Env]:
    """Check a task's class and options, and return a function that builds it. Errors name the config's `key`."""
    return _find_with_options(config, key, needs_a_reward)[0]


def load_task(config: EnvConfig, key: str = "env", needs_a_reward: bool = True) -> LoadedTask:
    """Build one instance and inspect it. That also loads any data set, outside the time limit on episodes' calls."""
    make, added = _find_with_options(config, key, needs_a_reward)
    name = name_of(config.name)
    try:
        env = make()
    except UserError as error:
        if key == "env":
            raise
        raise UserError(f"{key} (for which `env` stands in this message): {error}") from error
    except Exception as error:
        raise UserError(f"{key}: building {name} failed with {type(error).__name__}: {error}") from error
    try:
        inspect.signature(env.reset).bind(seed=0, options={})
    except TypeError:
        raise UserError(f"{key}: {name} must define reset(self, *, seed, options).") from None

    def declared(attribute: str, default: Any = False) -> Any:
        """Return what a built-in task says of itself. A user's class may use the same name for something else."""
        return getattr(env, attribute, default) if _is_built_in(type(env)) or isinstance(env, DataTask) else default

    own_rewards = declared("own_rewards", ())
    rewards = [*own_rewards, *added.rewards_for(declared("columns", None))]
    marked = [reward for reward in rewards if reward.decides_success]
    first = [reward for reward in rewards if reward.decides_success is None][:1]
    # An OpenEnv server that only offers tools never says whether an episode succeeded.
    reports_success = _names_success(env) and not _is_one_of(type(env), "openenv")
    deciders = marked or own_rewards or ([] if reports_success else first)
    if _is_one_of(type(env), "trl") and not rewards and needs_a_reward:
        raise UserError(f"{key}.reward is missing, and the task {name} needs it. {_WHO_NEEDS_NO_REWARD}")
    if _is_one_of(type(env), "agent") and added.tools:
        raise UserError(f"{key}.tools: an agent offers the model its own tools. Remove this.")
    runs_own_code = not _is_built_in(type(env)) or _is_one_of(type(env), "trl")
    task = LoadedTask(
        make,
        max_actions=getattr(env, "max_actions", 2),
        blocking=bool(getattr(env, "blocking", False) or (added.blocking and runs_own_code)) or is_async(env),
        kind=type(env),
        needs_history=bool(getattr(env, "needs_history", False)),
        data_digest=getattr(env, "data_digest", None),
        data_split=split if isinstance(split := getattr(env, "data_split", None), Split) else None,
        counts=getattr(env, "task_counts", {}),
        has_expert=callable(getattr(env, "expert", None)),
        tools=added.tools,
        rewards=rewards,
        deciders=[reward.name for reward in deciders],
        is_judged_by_rewards=bool(marked),
        success_reward=added.success_reward,
        has_fixed_rewards=_is_one_of(type(env), *_WITH_FIXED_REWARDS),
        needs_a_reward=needs_a_reward or bool(rewards),
        rewards_block=bool(added.blocking),
        gives_images=any(tool.gives_images for tool in added.tools) or _gives_images(env),
        gives_tools=bool(added.tools) or declared("gives_tools"),
        gives_messages=declared("gives_messages"),
    )
    if not isinstance(task.counts, Mapping) or not all(isinstance(n, int) and n > 0 for n in task.counts.values()):
        raise UserError(
            f"{key}: task_counts of {name} must be like {{'train': 900, 'val': 100}}, not {task.counts!r:.60}."
        )
    if not isinstance(task.max_actions, int) or task.max_actions < 1:
        raise UserError(f"{key}: max_actions of {name} must be 1 or more, not {task.max_actions!r}.")
    try:
        awaited(getattr(env, "close", lambda: None)(), timeout=10)
    except Exception as error:  # it may open what it closes in reset
        logging.getLogger(__name__).info("Closing a task that was never reset raised %s", first_line(error))
    return task


def unknown_options(config: EnvConfig) -> list[str]:
    """Return the config's options that its task has no use for. `reward` is one, if the task gives its own rewards."""
    task, options = _class_and_options(config, "env")
    suited = common_options.NAMES if _is_one_of(task, "dataset", "trl", "agent") else ("tools",)
    return [name for name in _unknown(task, options) if name not in suited]


def _find_with_options(
    config: EnvConfig, key: str, needs_a_reward: bool
) -> tuple[Callable[[], Env], common_options.CommonOptions]:
    """Divide the options between the class and `CommonOptions`. The class gets any that it names."""
    task, options = _class_and_options(config, key)
    for name in ("tools", "reward"):
        if _names_a_function(options.get(name)) and name not in (*_named_parameters(task), *_unknown(task, options)):
            raise UserError(
                f"{key}.{name} could be meant for the trainer, or for {task.__name__}, which takes **kwargs. For the "
                f"trainer, remove **kwargs. For the class, give it an argument `{name}`."
            )
    common = {name: options[name] for name in _unknown(task, options) if name in common_options.NAMES}
    added = common_options.CommonOptions(common, key)
    own = {name: value for name, value in options.items() if name not in common}
    if _is_one_of(task, "dataset") and not added.rewards and needs_a_reward:  # before its data is read
        raise UserError(f"{key}.reward is missing, and the task dataset needs it. {_WHO_NEEDS_NO_REWARD}")
    own = _checked_options(task, own, key, name_of(config.name))
    are_for_answers = added.rewards and all(reward.takes_the_answer for reward in added.rewards)
    if config.name == "dataset" and (added.tools or not are_for_answers):
        own["_prefers_prompt"] = True
    return lambda: task(**copy_containers(own)), added


def _class_and_options(config: EnvConfig, key: str) -> tuple[type, dict[str, Any]]:
    """Return the task's class and its options. A class without `step` is taken to be written for TRL."""
    task = _find_class(config.name, key)
    options = config.model_extra or {}
    if callable(getattr(task, "step", None)):
        return task, options
    if "seed" in inspect.signature(task.reset).parameters:  # type: ignore[attr-defined]
        raise UserError(
            f"{key}.name: {name_of(config.name)} must be a class with the methods reset and step. If it is written "
            f"for TRL, set {key}.name=trl, and give it as {key}.factory."
        )
    return _find_class("trl", key), options | {"factory": task}


def _names_a_function(option: Any) -> bool:
    if isinstance(option, dict) and "mcp" in option:
        return True
    if isinstance(option, dict | list | tuple):
        return any(map(_names_a_function, option.values() if isinstance(option, dict) else option))
    return callable(option) or (isinstance(option, str) and ":" in option)


def _names_success(env: Env) -> bool:
    """Whether the code of `step`, or of a method or a function of its module that it calls, has the key "success".

    Many tasks set it only on a win, so a lost episode would not show that the task decides success.
    """

    def methods(name: str) -> list[Any]:
        return [inspect.unwrap(vars(kind)[name]) for kind in type(env).__mro__ if name in vars(kind)]

    functions = list(filter(inspect.isfunction, methods("step")))
    for function in functions:
        for name in function.__code__.co_names:
            helper = function.__globals__.get(name)
            helpers = [helper] if getattr(helper, "__globals__", None) is function.__globals__ else []
            functions += [own for own in (*methods(name), *helpers) if inspect.isfunction(own) and own not in functions]
    constants = (own for function in functions for own in function.__code__.co_consts)
    return any("success" in (own if isinstance(own, tuple) else [own]) for own in constants)


def _is_one_of(task: type, *names: str) -> bool:
    """Whether a class is one of these built-in tasks, or a subclass. It imports none of them, as some need extras."""
    references = {f"{kind.__module__}:{kind.__name__}" for kind in task.__mro__}
    return any(BUILT_IN[name] in references for name in names)


def _gives_images(env: Env) -> bool | None:
    """Return what a class says of this, or None if its code uses Pillow, so that only a `reset` can tell."""
    if isinstance(says := getattr(env, "gives_images", None), bool):
        return says
    classes = [own for own in type(env).__mro__ if not _is_built_in(own)]
    methods = [member for own in classes for member in vars(own).values() if inspect.isfunction(member)]
    names = [name for method in methods for name in method.__code__.co_names]
    for value in (value for method in methods for value in method.__globals__.values()):
        names.append(value.__name__ if inspect.ismodule(value) else value.__module__ if inspect.isclass(value) else "")
    return None if any(str(name).partition(".")[0] == "PIL" for name in names) else False


def _is_built_in(task: type) -> bool:
    return task.__module__.startswith("fastragen.envs.")


def _find_class(name: Any, key: str) -> type:
    reference = BUILT_IN.get(name, name) if isinstance(name, str) else name
    if isinstance(reference, str) and ":" not in reference:
        installed = {entry.name: f"{entry.module}:{entry.attr}" for entry in entry_points(group=ENTRY_POINTS)}
        if name not in installed:
            raise UserError(
                f"{key}.name: there is no task named {name!r}. {suggest(name, [*BUILT_IN, 'mixture', *installed])} "
                "For a task of your own, write module:Class or file.py:Class."
            )
        reference = installed[name]
    task = import_object(reference, f"{key}.name", "class")
    if not inspect.isclass(task) or not callable(getattr(task, "reset", None)):
        raise UserError(f"{key}.name: {name_of(name)} must be a class with the methods reset and step.")
    return task


def _named_parameters(task: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(task).parameters.values()
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return {p.name: p for p in named if not (p.name.startswith("_") and _is_built_in(task))}


def _unknown(task: type, options: dict[str, Any]) -> list[str]:
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(task).parameters.values())
    return [] if takes_any else [name for name in options if name not in _named_parameters(task)]


def _checked_options(task: type, options: dict[str, Any], key: str, task_name: str) -> dict[str, Any]:
    """Check the options' names. For built-in tasks, whose annotations can be trusted, also check their values."""
    named = _named_parameters(task)
    for name in _unknown(task, options):
        raise UserError(f"Unknown key {key}.{name}. {suggest(name, dict.fromkeys([*named, *common_options.NAMES]))}")
    for name, parameter in named.items():
        if name not in options and parameter.default is parameter.empty:
            raise UserError(f"{key}.{name} is missing, and the task {task_name} needs it.")
    if not _is_built_in(task):
        return options
    fields: dict[str, Any] = {name: (named[name].annotation, ...) for name in options}
    schema = create_model(task.__name__, **fields)
    return dict(validated(schema, options, f"{key}."))
