"""The trainer's weights in the form that vLLM's `reload_weights` takes.

Up to 0.35, vLLM reloads a layer into a placeholder, and keeps what its weight loaders were given. Whatever a model's
code copies straight into a parameter is lost, with only a warning. gpt-oss does that with its experts and its sinks.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastragen.model.checkpoint_names import CheckpointNames
from fastragen.model.towers import towers
from fastragen.model.weights import plain_weights
from fastragen.rollout.engines.vllm_experts import as_stacks, is_stack, one_by_one


def weights_for_vllm(
    model: Any, device: torch.device, dtype: torch.dtype, stacked: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the language model's weights one at a time, with any adapters added in.

    A mixture's experts stay `stacked` if vLLM takes them so. If the weights are sharded, all ranks must read them.
    """
    names = CheckpointNames(model)
    experts = as_stacks if stacked else one_by_one
    for group in names.groups(plain_weights(model, device, dtype, _names_outside_towers(model))):
        (name, tensor), *others = group.items()
        yield from experts(names, name, tensor) if is_stack(name) and not others else names.convert(group).items()


def reload_sinks_in_place() -> None:
    """Tell vLLM to make no placeholder for attention sinks, as 0.32 has no weight loader for them."""
    from vllm.model_executor.model_loader.reload import meta

    meta.SKIP_TENSORS.add("sinks")
    meta.SKIP_LOAD_TENSORS.add("sinks")


def _names_outside_towers(model: Any) -> set[str]:
    prefixes = tuple(f"{name}." for name in towers(model))
    return {key.replace(".base_layer.", ".") for key in model.state_dict() if not key.startswith(prefixes)}
