"""The trainer's weights in the form that vLLM's `reload_weights` takes.

vLLM reloads a layer into a placeholder, and keeps what its weight loaders were given. Whatever a model's code copies
straight into a parameter is lost, with only a warning. gpt-oss does that with its stacked experts and its sinks.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastragen.model.checkpoint_names import as_in_checkpoint
from fastragen.model.towers import towers
from fastragen.model.weights import plain_weights

_GPT_OSS_EXPERT_NAMES = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


def weights_for_vllm(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yield the language model's weights one at a time, with any adapters added in.

    If they are sharded, all ranks must read them.
    """
    weights = as_in_checkpoint(model, plain_weights(model, device, dtype, _names_outside_towers(model)))
    return _split_gpt_oss_experts(weights) if model.config.model_type == "gpt_oss" else weights


def reload_sinks_in_place() -> None:
    """Tell vLLM to make no placeholder for attention sinks. 0.32 has no weight loader for them, and 0.35 has."""
    from vllm.model_executor.model_loader.reload import meta

    meta.SKIP_TENSORS.add("sinks")
    meta.SKIP_LOAD_TENSORS.add("sinks")


def _names_outside_towers(model: Any) -> set[str]:
    prefixes = tuple(f"{name}." for name in towers(model))
    return {key.replace(".base_layer.", ".") for key in model.state_dict() if not key.startswith(prefixes)}


def _split_gpt_oss_experts(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield each expert alone, under the names that vLLM passes to a weight loader."""
    for name, tensor in weights:
        module, _, parameter = name.rpartition(".")
        if module.endswith(".experts"):
            for index, expert in enumerate(tensor):
                yield f"{module}.{index}.{_GPT_OSS_EXPERT_NAMES[parameter]}", expert
        else:
            yield name, tensor
