"""Find the parts of a transformers model, and the facts that its config names in several ways."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn


def decoder_layers(model: Any) -> list[nn.Module]:
    """Return the language model's layers: the members of its module list that holds the most parameters."""
    stacks = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))


def language_model(model: Any) -> nn.Module:
    """The model without any vision tower. Some have their head in it, and some do not."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def first_set(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def final_softcap(config: Any) -> float | None:
    return first_set(config, "final_logit_softcapping", "logits_soft_cap")


def expert_count(config: Any) -> int:
    return first_set(config, "num_experts", "num_local_experts", "n_routed_experts") or 0


def visited_experts(config: Any) -> int:
    """How many experts of a layer a token goes through."""
    return first_set(config, "num_experts_per_tok", "top_k_experts") or 0 if expert_count(config) else 0


def rope_types(config: Any) -> set[str | None]:
    rope = getattr(config, "rope_parameters", None) or {}
    return {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}


def with_globals(function: Any, replacements: dict[str, Any]) -> Callable[..., Any]:
    """A copy of a function that sees other values for some globals.

    Replacing them in transformers' module would change every model in the process.
    """
    names = function.__globals__ | replacements
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
