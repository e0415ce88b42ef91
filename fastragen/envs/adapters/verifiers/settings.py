"""Find a verifiers environment, and make its config, with safe defaults in place of the library's."""

import logging
from collections.abc import Collection, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from pydantic import BaseModel, ValidationError
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.runtime import NetworkPolicyConfig
from verifiers.v1.runtimes import RuntimeConfig, runtime_is_local
from verifiers.v1.utils import loaders
from verifiers.v1.utils.generic import deep_merge

from fastragen.envs.adapters.verifiers.local import CLOUD, LocalRuntime, is_in_the_cloud
from fastragen.envs.task.imports import make_importable
from fastragen.errors import UserError, first_line

Place = tuple[str | int, ...]  # of a setting in the library's config

_RUNTIMES = RuntimeConfig.__origin__
_CONTAINERS = "docker, podman or apptainer"


def import_environment(name: str) -> str:
    """Import an installed package, a file or a package's folder, and return the id that the library knows it by."""
    path = Path(name).expanduser().resolve()
    source = path if name.endswith(".py") else path / "__init__.py"
    is_a_path = name.endswith(".py") or source.is_file()
    if is_a_path and not source.is_file():
        raise UserError(f"env.id: there is no file {path}. A relative path starts from the current folder.")
    if is_a_path and not (path.stem.isidentifier() and path.stem == path.stem.lower()):
        raise UserError(
            f"env.id: rename {path.name}. The library imports it, so it needs a module's name in lower case."
        )
    known_as = path.stem if is_a_path else name
    folder = path.parent if is_a_path else Path.cwd()
    make_importable(folder)
    try:
        found = Path(loaders.import_taskset(known_as).__file__ or "").resolve()
        if is_a_path and found != source:
            raise UserError(f"env.id: rename {path.name}, as {known_as} is already the name of {found}.")
        loaders.taskset_class(known_as)
    except UserError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, ModuleNotFoundError) else error
        advice = (
            "Install it first: nothing is fetched from a hub."
            if isinstance(cause, ModuleNotFoundError)
            else "It must be written for verifiers.v1, and export a Taskset in __all__."
        )
        raise UserError(f"env.id: importing {name} failed with {first_line(cause).rstrip('.')}. {advice}") from error
    if folder in (found.parent, found.parent.parent):
        LocalRuntime.folders.add(str(folder))
    return known_as


def local_config(
    name: str, options: dict[str, Any], taskset: dict[str, Any], changes: dict[str, Any]
) -> tuple[Any, str]:
    """Return the environment's config, and the name of the role that is trained."""
    if "taskset" in options or "id" in taskset | changes:
        raise UserError("The taskset's name belongs in env.id, and its options in env.taskset.")
    if "interception" in options:
        raise UserError("env.options.interception: the library's servers stay on loopback. Remove this.")
    given = options | {"taskset": deep_merge(taskset, changes) | {"id": name}}
    try:
        config = loaders.resolve_env_config(deepcopy(given))
    except ValidationError as error:
        raise UserError("\n".join(f"{_key(own['loc'])}: {own['msg']}." for own in error.errors())) from None
    agents = agent_config_fields(config)
    roles = {role: _with_defaults(agent, role, name, is_quiet=bool(changes)) for role, agent in agents.items()}
    config = config.model_copy(update=roles)
    for place, value in _settings_in(config, ()):
        _check_it_stays_here(place, value, _is_given(given, place))
    for role, agent in roles.items():
        runs_code = loaders.harness_class(agent.harness.id).EXECUTES_CODE
        if runs_code and not _is_given(given, (role, "runtime")):
            raise UserError(
                f"The harness {agent.harness.id} runs the model's commands. Set {_key((role, 'runtime', 'type'))} to "
                f"{_CONTAINERS}, or to subprocess to let them run on this machine with your permissions."
            )
    return config, _trained_role(roles)


def check_tasks_fit(config: Any, role: str, tasks: Collection[Any]) -> None:
    """Refuse tasks that need a container if the trained role has none."""
    agent = getattr(config, role)
    if isinstance(agent.runtime, vf.SubprocessConfig) and (
        loaders.harness_class(agent.harness.id).NEEDS_CONTAINER or any(map(_needs_a_container, tasks))
    ):
        raise UserError(
            f"{config.env_id} with the harness {agent.harness.id} needs a container. Set "
            f"{_key((role, 'runtime', 'type'))} to {_CONTAINERS}."
        )


def _needs_a_container(task: Any) -> bool:
    limits = NetworkPolicyConfig().with_task_network_policy(task.data.network_allow, task.data.network_block)
    return task.NEEDS_CONTAINER or task.data.image is not None or limits.network_restricted


def _with_defaults(agent: Any, role: str, name: str, is_quiet: bool) -> Any:
    """Replace the library's defaults, which are a sandbox in its maker's cloud, and a shell in that."""
    is_default = "runtime" not in agent.model_fields_set and isinstance(agent.runtime, vf.PrimeConfig)
    runtime = vf.SubprocessConfig() if is_default else agent.runtime
    usual = loaders.default_harness_id(name)
    if agent.harness is None and usual == "bash" and isinstance(runtime, vf.SubprocessConfig):
        usual = "null"
        if not is_quiet:
            logging.getLogger(__name__).warning(
                "The model chats and calls the tools of %s, without the shell that verifiers gives it by default. If "
                "the tasks need one, set %s=docker.",
                *(name, _key((role, "runtime", "type"))),
            )
    harness = agent.harness or loaders.harness_config_type(usual)(id=usual)
    return agent.model_copy(update={"runtime": runtime, "harness": harness})


def _check_it_stays_here(place: Place, value: Any, is_given: bool) -> None:
    key = _key(place)
    if isinstance(value, str) and is_in_the_cloud(value):
        raise UserError(f"{key} is {value}, in {CLOUD}. Set it to a server of your own.")
    if not isinstance(value, _RUNTIMES) or isinstance(value, vf.SubprocessConfig):
        return
    if not runtime_is_local(value):
        raise UserError(
            f"{key}.type is {value.type}, which would send episodes through {CLOUD}. Set it to subprocess, "
            f"{_CONTAINERS}."
        )
    if not is_given:
        raise UserError(
            f"The environment asks for a container, which downloads its image and programs. To allow that, set "
            f"{key}.type={value.type}."
        )


def _trained_role(roles: dict[str, Any]) -> str:
    """Return the one role that calls our endpoint, all of whose calls are trained on."""
    ours = [role for role, agent in roles.items() if agent.client is None]
    if len(ours) != 1:
        raise UserError(
            f"Exactly one of the roles {', '.join(roles)} is trained: the one without a client. Give each other role "
            "a model, as in env.options.ROLE={model: NAME, client: {type: eval, base_url: URL, api_key_var: VAR}}."
        )
    for role, agent in roles.items():
        if (agent.model is None) != (role in ours):
            needed = "null, as this role is the model that is trained" if role in ours else "a model of its client"
            raise UserError(f"Set {_key((role, 'model'))} to {needed}.")
    retries = roles[ours[0]].retries
    if retries.max_retries or any(rule.max_retries for rule in retries.rules):
        raise UserError(
            f"The calls of a failed attempt would be trained on. Set {_key((ours[0], 'retries'))} to "
            "{max_retries: 0, rules: []}. An episode that meets an outage is replayed anyway."
        )
    return ours[0]


def _settings_in(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    yield place, value
    if isinstance(value, BaseModel | dict | list | tuple):
        for name, inner in enumerate(value) if isinstance(value, list | tuple) else dict(value).items():
            yield from _settings_in(inner, (*place, name))


def _is_given(given: Any, place: Place) -> bool:
    return any(place == own for own, _ in _settings_in(given, ()))


def _key(place: Place) -> str:
    return ".".join(map(str, ("env", *place) if place[:1] == ("taskset",) else ("env", "options", *place)))
