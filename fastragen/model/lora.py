"""Add peft's LoRA adapters to a model in place, and gather its whole weights with any adapters merged in."""

import re
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from fastragen.errors import UserError, first_line, missing_extra
from fastragen.model.hf.anatomy import expert_count, towers

if TYPE_CHECKING:  # scoring must import without pydantic, as on a bare GPU machine
    from fastragen.config.schema import Config

_DROPPED = 0xFFFF  # the bits of fp32 that bf16 does not have
_STRIDE = 40503  # 2**16 over the golden ratio, whose multiples spread most evenly


def require_peft() -> None:
    try:
        import peft  # noqa: F401
    except ModuleNotFoundError:
        raise missing_extra("lora.rank", "lora") from None


def add_checked_adapters(config: "Config", model: Any) -> None:
    """Add adapters to a model that has no weights, and refuse settings that do not fit it."""
    require_peft()
    from peft.tuners import lora

    try:
        with no_init_weights():  # drawing them would take seconds for a large model
            add_adapters(config, model)
    except ValueError as error:
        raise UserError(f"lora.targets does not fit {config.model.name} ({first_line(error)})") from error
    adapted = {name: module for name, module in model.named_modules() if isinstance(module, lora.LoraLayer)}
    for name, module in adapted.items():
        if type(module) is not lora.Linear or module is model.get_output_embeddings():
            raise UserError(
                f"lora.targets takes in {name}, but only linear layers other than the head can be adapted. "
                "Name them, as in lora.targets=[q_proj,k_proj,v_proj,o_proj]."
            )
    for target in () if config.lora.targets is None else config.lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in adapted):  # peft is content if any other matches
            raise UserError(f"lora.targets has {target!r}, but {config.model.name} has no such layer.")
    if config.vision.train and not any(name.startswith(f"{tower}.") for name in adapted for tower in towers(model)):
        raise UserError(
            "vision.train is set, but lora.targets names no layer of the vision encoder. Remove one of them."
        )


def add_adapters(config: "Config", model: Any) -> None:
    """Add adapters to the model in place, and freeze everything else."""
    from peft import inject_adapter_in_model

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        inject_adapter_in_model(_peft_config(config, model), model)
    if expert_count(model.config.get_text_config()):
        # On loading, peft would take a short name such as up_proj to mean the stacked experts too.
        settings_of(model).target_modules = {name for name, part in model.named_modules() if hasattr(part, "lora_A")}


def without_adapters(model: Any) -> AbstractContextManager[None]:
    """Inside, the adapters are scaled to 0.

    peft's own switch would also change which parameters require grad, behind FSDP's back.
    """
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0.0)


def settings_of(model: Any) -> Any:
    """Return peft's config of the adapters that a model was given."""
    return model.peft_config["default"]


def _peft_config(config: "Config", model: Any) -> Any:
    from peft import LoraConfig

    frozen = [] if config.vision.train else list(towers(model))
    beside = tuple(f"{name}." for name in frozen)
    # A Mamba layer hands these weights to its kernels, past any adapter.
    mambas = [module for module in model.modules() if "Mamba" in type(module).__name__]
    fused = {getattr(module, name, None) for module in mambas for name in ("dt_proj", "out_proj")}
    # Not peft's "all-linear", which also takes in the routers and fused experts of a mixture of experts.
    linear = [
        name
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D)
        and module is not model.get_output_embeddings()
        and module not in fused
        and not f"{name}.".startswith(beside)
    ]
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,
        target_modules=config.lora.targets or linear,
        exclude_modules="|".join(rf"{re.escape(name)}(\..*)?" for name in frozen) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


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
