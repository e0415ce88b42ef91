"""The names, signatures, flags and config keys that users' programs may rely on, as plain data."""

import argparse
import inspect
from importlib import import_module

BUILT_IN_TASKS = [
    "agent:Agent", "code:Code", "countdown:Countdown", "dataset:DatasetTask", "frozen_lake:FrozenLake", "math:Math",
    "navigate:Navigate", "search:Search", "sokoban:Sokoban", "webshop:WebShop", "adapters.gymnasium:Gymnasium",
    "adapters.http:Remote", "adapters.openenv:OpenEnv", "adapters.reasoning_gym:ReasoningGym",
    "adapters.trl:TrlEnvironment",
]  # fmt: skip
MONITOR_MEMBERS = ["update", "regime", "should_stop", "state_dict", "load_state_dict"]
PUBLIC_NAMES = {
    "fastragen": [
        "CollapseMonitor", "check_env", "collapse_metrics", "cross_score", "snr_filter", "train", "sft", "evaluate",
        "shared_logprobs",
        *(f"CollapseMonitor.{member}" for member in MONITOR_MEMBERS),
    ],
    "fastragen.cli.program": ["main"],
    "fastragen.config": ["Config"],
    "fastragen.config.loading": ["load_config"],
    "fastragen.errors": ["Interrupted", "RunError", "UserError"],
    "fastragen.integrations.trl": ["CollapseCallback", "add_snr_filter", "share_prefixes"],
    **{f"fastragen.envs.{task.split(':')[0]}": [task.split(":")[1]] for task in BUILT_IN_TASKS},
    "fastragen_kernels": [
        "cross_scores", "group_stats", "linear_logprobs", "linear_loss", "logits_logprobs", "mi_row_stats",
        "Teacher", "linear_divergence", "TreePlan", "merge_prefixes", "tree_attention",
    ],
    "fastragen_kernels.compat.trl": ["entropy_from_logits", "selective_log_softmax"],
    "fastragen_kernels.compat.verl": ["entropy_from_logits", "linear_cross_entropy", "logprobs_from_logits"],
}  # fmt: skip


def parameters_of(path):
    """The parameters of `module:name`, each as its name, kind and default. Properties and errors have none."""
    module, name = path.split(":")
    found = import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    is_error = isinstance(found, type) and issubclass(found, BaseException)
    if is_error or isinstance(found, property):
        return []
    if hasattr(found, "model_fields"):  # a config's defaults are objects, and its keys are pinned apart
        return []
    return [
        {"name": parameter.name, "kind": parameter.kind.name, "default": _default(parameter)}
        for parameter in inspect.signature(found).parameters.values()
    ]


def _default(parameter):
    return None if parameter.default is parameter.empty else repr(parameter.default)


def signatures():
    paths = [f"{module}:{name}" for module, names in PUBLIC_NAMES.items() for name in names]
    return {path: parameters_of(path) for path in paths}


def command_line():
    """For each command, its flags and positional arguments, with their defaults and choices."""
    from fastragen.cli.program import _parser

    (commands,) = [action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return {
        name: {
            flag: {"nargs": action.nargs, "default": repr(action.default), "choices": list(action.choices or [])}
            for action in command._actions
            for flag in action.option_strings or [action.dest]
        }
        for name, command in commands.choices.items()
    }
