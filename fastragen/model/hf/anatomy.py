"""Find the parts of a transformers model, and the facts that configs name in several ways.

A *tower* is a part beside the language model, such as a vision encoder. Towers are loaded and exported, but trained
only with `vision.train`. This file alone decides which parts those are.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside any wrappers, such as peft's or DDP's, or None if there is none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def language_model(model: Any) -> nn.Module:
    """The model without any vision tower. Some have their head in it, and some do not."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def decoder_layers(model: Any) -> list[nn.Module]:
    """Return the language model's layers: the members of its module list that holds the most parameters."""
    stacks = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))


def towers(model: Any) -> dict[str, nn.Module]:
    """Return, by name, the largest modules that have parameters and share none with the language model."""
    text = _text_parameters(model)

    def search(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, module in parent.named_children():
            parameters = set(module.parameters())
            if parameters <= text:
                continue
            if parameters.isdisjoint(text):
                yield prefix + name, module
            else:
                yield from search(module, f"{prefix}{name}.")

    return dict(search(model, ""))


def tower_parameters(model: Any) -> dict[str, nn.Parameter]:
    text = _text_parameters(model)
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in text}


def freeze_towers(model: Any) -> None:
    for parameter in tower_parameters(model).values():
        parameter.requires_grad_(False)


def unfreeze_towers(model: Any) -> None:
    for parameter in tower_parameters(model).values():
        parameter.requires_grad_(True)


def list_towers_last(model: Any) -> None:
    """Put each tower behind its siblings, so that a model's first parameter is one of its language model's."""
    for name in towers(model):
        owner, _, attribute = name.rpartition(".")
        siblings = model.get_submodule(owner)._modules
        siblings[attribute] = siblings.pop(attribute)


def first_set(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def final_softcap(config: Any) -> float | None:
    return first_set(config, "final_logit_softcapping", "logits_soft_cap")


def logit_scale(config: Any) -> float:
    return (first_set(config, "logit_scale", "lm_head_multiplier") or 1) / (first_set(config, "logits_scaling") or 1)


def unstretched_length(config: Any) -> int | None:
    """Return the length past which LongRoPE turns a sequence by other angles, or None without LongRoPE."""
    return config.rope_parameters["original_max_position_embeddings"] if "longrope" in rope_types(config) else None


def expert_count(config: Any) -> int:
    return first_set(config, "num_experts", "num_local_experts", "n_routed_experts") or 0


def visited_experts(config: Any) -> int:
    """How many experts of a layer a token goes through."""
    return first_set(config, "num_experts_per_tok", "top_k_experts") or 0 if expert_count(config) else 0


def weights_used(module: nn.Module, config: Any) -> int:
    """How many weights a token meets. A mixture's experts are stacked in one parameter, of which it visits a few."""
    experts = expert_count(config)
    return sum(
        p.numel() * visited_experts(config) // experts if p.ndim == 3 and len(p) == experts else p.numel()
        for p in module.parameters()
    )


def rope_types(config: Any) -> set[str | None]:
    rope = getattr(config, "rope_parameters", None) or {}
    return {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}


def forward_of(module: nn.Module) -> Any:
    """Return the `forward` of a module's class, without its decorators."""
    return inspect.unwrap(type(module).forward)


def names_used_by(module: nn.Module) -> tuple[str, ...]:
    return forward_of(module).__code__.co_names


def with_globals(function: Any, replacements: dict[str, Any]) -> Callable[..., Any]:
    """A copy of a function that sees other values for some globals.

    Replacing them in transformers' module would change every model in the process.
    """
    names = function.__globals__ | replacements
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def overriding(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Inside, one module has another value for an attribute or a method."""
    before = {name: vars(module)[name]} if name in vars(module) else {}
    vars(module)[name] = value
    try:
        yield
    finally:
        vars(module).update(before)
        if not before:
            del vars(module)[name]


def _text_parameters(model: Any) -> set[nn.Parameter]:
    parts = language_model(model), model.get_input_embeddings(), model.get_output_embeddings()
    return {parameter for part in parts if part is not None for parameter in part.parameters()}
