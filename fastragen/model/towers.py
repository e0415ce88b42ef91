"""The parts of a composite model that lie beside its language model: vision and audio towers, and their projectors.

They are loaded and exported, but trained only with `vision.train`. This file alone decides which parts those are.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from fastragen.model.anatomy import language_model


def freeze_towers(model: Any) -> None:
    for parameter in tower_parameters(model).values():
        parameter.requires_grad_(False)


def unfreeze_towers(model: Any) -> None:
    for parameter in tower_parameters(model).values():
        parameter.requires_grad_(True)


def tower_parameters(model: Any) -> dict[str, nn.Parameter]:
    text = _text_parameters(model)
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in text}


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


def list_towers_last(model: Any) -> None:
    """Put each tower behind its siblings, so that a model's first parameter is one of its language model's."""
    for name in towers(model):
        owner, _, attribute = name.rpartition(".")
        siblings = model.get_submodule(owner)._modules
        siblings[attribute] = siblings.pop(attribute)


def _text_parameters(model: Any) -> set[nn.Parameter]:
    parts = language_model(model), model.get_input_embeddings(), model.get_output_embeddings()
    return {parameter for part in parts if part is not None for parameter in part.parameters()}
