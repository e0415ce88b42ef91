"""Find the advantage and the loss that a config names, and call them so that a mistake names its cause."""

import inspect
import operator
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fastragen.algo import losses
from fastragen.algo.gigpo import gigpo
from fastragen.config.objects import name_of
from fastragen.config.schema import AlgorithmConfig, Config
from fastragen.envs.task.imports import import_object
from fastragen.episode import Episode, by_group
from fastragen.errors import RunError, UserError, first_line, suggest

LOSS_INPUTS = (
    *("logprobs", "old_logprobs", "advantages", "entropy", "reference_logprobs", "engine_logprobs"),
    *("episode", "config"),
)
_ADVANTAGES = {"gigpo": gigpo}
_LOSSES = {"gspo": losses.gspo, "cispo": losses.cispo}


class NamedFunction:
    """A function that gets the inputs which its parameters name."""

    def __init__(self, key: str, function: Callable[..., Any], inputs: Collection[str], by_position: int = 0) -> None:
        """The first `by_position` parameters may have any name."""
        self.function = function
        self.name = f"{key} ({name_of(function)})"
        if inspect.iscoroutinefunction(function):
            raise UserError(f"{self.name} must be a plain function, not an async one.")
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < by_position:
            raise UserError(f"{self.name} must take an argument.")
        named = [p for p in parameters[by_position:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        for parameter in named:
            if parameter.name not in inputs and parameter.default is parameter.empty:
                raise UserError(
                    f"{self.name} has a parameter {parameter.name!r}, for which there is no input. "
                    + suggest(parameter.name, inputs)
                )
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.wanted = set(inputs) if takes_all else {parameter.name for parameter in named} & set(inputs)

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        try:
            return self.function(*arguments, **{name: inputs[name] for name in self.wanted})
        except Exception as error:
            # The first frame is this one, and the second the function's own.
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise self.error(f"raised {first_line(error)} (at {frame.filename}, line {frame.lineno})") from error

    def error(self, problem: str) -> RunError:
        return RunError(f"{self.name} {problem}.")


def find_advantage(config: Config) -> NamedFunction | None:
    """Return the config's advantage function, or None if it takes the algorithm's own."""
    if config.algorithm.advantage is None:
        return None
    key = "algorithm.advantage"
    return NamedFunction(key, _find(config.algorithm.advantage, key, _ADVANTAGES), ["config"], by_position=1)


def find_loss(config: Config) -> NamedFunction:
    key = "algorithm.loss"
    if config.is_supervised:
        return NamedFunction(key, losses.likelihood, LOSS_INPUTS)
    loss = NamedFunction(key, _find(config.algorithm.loss or losses.clipped_surrogate, key, _LOSSES), LOSS_INPUTS)
    reference = inspect.signature(loss.function).parameters.get("reference_logprobs")
    if reference is not None and reference.default is reference.empty and not config.algorithm.kl_coef:
        raise UserError(f"{loss.name} takes reference_logprobs, which needs an algorithm.kl_coef above 0.")
    return loss


def _find(reference: Any, key: str, built_in: dict[str, Any]) -> Callable[..., Any]:
    if isinstance(reference, str) and ":" not in reference:
        if reference not in built_in:
            raise UserError(
                f"{key}: none is named {reference!r}. {suggest(reference, built_in)} "
                "For one of your own, write module:function or file.py:function."
            )
        return built_in[reference]
    function = import_object(reference, key, "function")
    if not callable(function):
        raise UserError(f"{key}: {reference} is not a function.")
    return function


def advantages_from(function: NamedFunction, episodes: list[Episode], config: AlgorithmConfig) -> Tensor:
    """Call the function on each group, and return the advantage of each sampled token."""
    found = {}
    for number, group in by_group(episodes).items():
        given = list(group)
        result = function(given, config=config)
        if len(given) != len(group) or not all(map(operator.is_, given, group)):
            raise function.error("changed the list of episodes, so its results cannot be matched to them")
        try:
            results = list(result)
        except TypeError:
            raise function.error(f"must return a list with an item for each episode, not {result!r:.60}") from None
        if isinstance(result, dict | set) or len(results) != len(group):
            problem = f"returned a {type(result).__name__} of {len(results)} for the {len(group)} episodes of a group"
            raise function.error(f"{problem}, and must return a list with an item for each")
        for index, (episode, own) in enumerate(zip(group, results, strict=True)):
            found[id(episode)] = _of_tokens(function, own, episode, f"episode {index} of group {number}")
    return torch.cat([found[id(episode)] for episode in episodes])


def _of_tokens(function: NamedFunction, result: Any, episode: Episode, place: str) -> Tensor:
    try:
        values = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise function.error(f"returned {result!r:.60} for {place}, which is not a number or a list of them") from None
    turns = len(episode.turns)
    if values.shape not in ((), (turns,)):
        raise function.error(
            f"returned {values.numel()} numbers for {place}, which has {turns} turns. "
            "It must return one number, or a flat list with one for each turn"
        )
    if not values.float().isfinite().all():
        raise function.error(f"returned {values.tolist()} for {place}, which is not finite")
    return values.expand(turns).repeat_interleave(torch.tensor([length for length, _ in episode.turn_spans()]))
