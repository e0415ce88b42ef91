"""The trainer's weights in the form that vLLM loads, with a layer's experts in one tensor for each projection.

Under a stack's own name, vLLM cuts it up and calls its weight loader for each expert. Under the first expert's name it
passes the tensor on as it is, and that loader fills the whole parameter from a tensor that has an axis of experts.

Up to 0.35, vLLM reloads a layer into a placeholder, and keeps what its weight loaders were given. Whatever a model's
code copies straight into a parameter is lost, with only a warning. gpt-oss does that with its experts and its sinks.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fastragen.model.hf.anatomy import towers
from fastragen.model.hf.conversion import CheckpointNames
from fastragen.model.lora import plain_weights

# Their checkpoints hold stacks, so transformers has no name for one expert. These are the names that vLLM takes.
_PUBLISHED_STACKED = {"gemma4", "gemma4_text", "qwen3_5_moe", "qwen3_vl_moe"}
_PROJECTIONS = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
_GPT_OSS_NAMES = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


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


def takes_stacks(vllm_model: nn.Module) -> bool:
    """Whether each mixture layer of vLLM's model has a loader for stacks, and holds every expert exactly once."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    layers = [module for module in vllm_model.modules() if isinstance(module, RoutedExperts)]
    return bool(layers) and all(
        type(layer).weight_loader in (RoutedExperts.weight_loader, load_gpt_oss_stacks())
        and not layer.use_ep
        and not layer.expert_map_manager.num_fused_shared_experts
        and layer.moe_config.num_experts == layer.moe_config.num_logical_experts
        and (layer.quant_config is None or type(layer).weight_loader is RoutedExperts.weight_loader)
        for layer in layers
    )


@cache
def load_gpt_oss_stacks() -> Any:
    """Extend the loader of vLLM's gpt-oss to stacks, and return it. Call this before that model is built."""
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    load_one = GptOssRoutedExperts.weight_loader

    def weight_loader(
        layer: Any,
        param: nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        if loaded_weight.ndim < param.ndim:
            return load_one(layer, param, loaded_weight, weight_name, shard_id, expert_id, return_success)
        parallel = layer.moe_config.moe_parallel_config
        is_bias = loaded_weight.ndim == 2
        own = loaded_weight if is_bias else loaded_weight.mT
        if shard_id == "gpt_oss_w13":  # gates and ups alternate, so a rank's rows lie together
            own = own.chunk(parallel.tp_size, dim=1)[parallel.tp_rank]
        elif not is_bias:
            own = own.chunk(parallel.tp_size, dim=2)[parallel.tp_rank]
        elif parallel.tp_rank:  # the ranks' outputs are summed, so only the first adds the bias
            own = torch.zeros_like(own)
        param.data[tuple(map(slice, own.shape))].copy_(own)  # a kernel may have padded the parameter
        return True if return_success else None

    GptOssRoutedExperts.weight_loader = weight_loader
    return weight_loader


def reload_sinks_in_place() -> None:
    """Tell vLLM to make no placeholder for attention sinks, as 0.32 has no weight loader for them."""
    from vllm.model_executor.model_loader.reload import meta

    meta.SKIP_TENSORS.add("sinks")
    meta.SKIP_LOAD_TENSORS.add("sinks")


def is_stack(name: str) -> bool:
    """Whether this weight of a transformers model holds all of a layer's experts."""
    return name.rpartition(".")[0].endswith(".experts")


def as_stacks(names: CheckpointNames, name: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield views of the `stack`, one for each projection in it, named as those of the first expert.

    A stack that is laid out in an unknown way is given as the model's checkpoint has it.
    """
    module, _, parameter = name.rpartition(".")
    if names.model_type == "gpt_oss":
        yield f"{module}.0.{_GPT_OSS_NAMES[parameter]}", stack
        return
    first_expert = names.convert({name: stack[:1]})
    if list(first_expert) == [name] and names.model_type in _PUBLISHED_STACKED:
        keys = [f"{module}.0.{projection}.weight" for projection in _PROJECTIONS[parameter]]
        yield from zip(keys, stack.chunk(len(keys), dim=1), strict=True)
    elif stack.ndim == 3 and _are_rows_of(stack[0], list(first_expert.values())):
        yield from zip(first_expert, stack.chunk(len(first_expert), dim=1), strict=True)
    else:
        yield from names.convert({name: stack}).items()


def one_by_one(names: CheckpointNames, name: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the experts in a form that vLLM deals out itself, for a model that does not take stacks."""
    if names.model_type != "gpt_oss":
        yield from names.convert({name: stack}).items()
        return
    # Given the checkpoint's stacks, vLLM would copy them into a placeholder, and lose them.
    module, _, parameter = name.rpartition(".")
    for index, expert in enumerate(stack):
        yield f"{module}.{index}.{_GPT_OSS_NAMES[parameter]}", expert


def _are_rows_of(matrix: Tensor, parts: list[Tensor]) -> bool:
    """Whether `parts` are the equal runs of rows that make up the `matrix`, in order."""
    runs = matrix.chunk(len(parts))
    return len(runs) == len(parts) and all(map(torch.equal, runs, parts))


def _names_outside_towers(model: Any) -> set[str]:
    prefixes = tuple(f"{name}." for name in towers(model))
    return {key.replace(".base_layer.", ".") for key in model.state_dict() if not key.startswith(prefixes)}
