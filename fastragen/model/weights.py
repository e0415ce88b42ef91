"""A trained model's weights as an engine or an export wants them: whole, and with any adapters added in."""

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_DROPPED = 0xFFFF  # the bits of fp32 that bf16 does not have
_STRIDE = 40503  # 2**16 over the golden ratio, whose multiples spread most evenly


def whole(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Gather the full tensor. If it is sharded, all ranks must call this."""
    tensor = tensor.detach().to(device, dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def plain_weights(
    model: Any, device: torch.device, dtype: torch.dtype, names: Container[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights one at a time, named as in a model with no adapters. A tied head comes under both names."""
    for key, tensor in model.state_dict(keep_vars=True).items():
        name = key.replace(".base_layer.", ".")
        if ".lora_" in key or (names is not None and name not in names):
            continue
        if isinstance(tensor, nn.Parameter):
            tensor = whole(tensor, device, dtype)
        if key.endswith(".base_layer.weight"):
            layer = model.get_submodule(key.removesuffix(".base_layer.weight"))
            up, down = (whole(half["default"].weight, device, torch.float32) for half in (layer.lora_B, layer.lora_A))
            change = up @ down * layer.scaling["default"]
            tensor = rounded_without_bias(tensor + (change.T if layer.fan_in_fan_out else change), dtype)
        yield name, tensor


def rounded_without_bias(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert an fp32 weight, which this overwrites. To bf16, each number goes up or down, and the nearer is likelier.

    An adapter's change is mostly under half of the distance between two bf16 numbers, so rounding to the nearest would
    bring the starting weight back. The chances depend only on a number's place, so every rank and every sync agrees.
    """
    if dtype != torch.bfloat16:
        return weight.to(dtype)
    chances = torch.arange(weight.numel(), dtype=torch.int32, device=weight.device).mul_(_STRIDE).bitwise_and_(_DROPPED)
    weight.view(torch.int32).add_(chances.view(weight.shape)).bitwise_and_(~_DROPPED)
    return weight.to(dtype)
