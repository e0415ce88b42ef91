"""fp32 linear layers through oneDNN on x86. PyTorch's default there repacks the weight in every call of a few rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fastragen.model.hf.anatomy import overriding

# oneDNN compiles and keeps a kernel for each count of rows, which smaller products do not repay.
SMALLEST_WEIGHT = 100_000


@contextmanager
def faster_linears(model: nn.Module, device: torch.device, frozen: bool) -> Iterator[None]:
    """Use oneDNN if the model computes on a CPU `device`. Offloaded weights are on the CPU wherever it computes.

    If the weights are `frozen` for the length of the block, each is repacked once, at the cost of a copy.
    """
    layers = [
        layer
        for layer in (model.modules() if device.type == "cpu" else ())
        if type(layer) is nn.Linear and "forward" not in vars(layer) and _suits(layer.weight)
    ]
    with ExitStack() as stack:
        for layer in layers:
            forward = partial(_frozen_forward, layer, []) if frozen else partial(_forward, layer)
            stack.enter_context(overriding(layer, "forward", forward))
        yield


def frozen_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a linear function for passes without gradients. If oneDNN suits the weight, it holds a repacked copy."""
    if weight.is_cpu and weight.dtype == torch.float32 and _suits(weight) and torch.backends.mkldnn.enabled:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        return lambda inputs: _product(inputs, packed, bias)
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _suits(weight: Tensor) -> bool:
    return weight.numel() >= SMALLEST_WEIGHT and _is_available()


@cache
def _is_available() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    in_fp32 = inputs.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (in_fp32 and inputs.numel() and torch.backends.mkldnn.enabled):
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    if torch.is_grad_enabled():
        return _Linear.apply(inputs, layer.weight, layer.bias)
    return _product(inputs, layer.weight, layer.bias)


def _frozen_forward(layer: nn.Linear, product: list[Callable[[Tensor], Tensor]], inputs: Tensor) -> Tensor:
    """The first call fills `product`, so a layer that never runs, as in an idle vision encoder, is not repacked."""
    in_fp32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if torch.is_grad_enabled() or not (in_fp32 and inputs.numel()):
        return _forward(layer, inputs)
    if not product:
        product.append(frozen_product(layer.weight, layer.bias))
    return product[0](inputs)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight) = context.saved_tensors
        needed = context.needs_input_grad
        rows = upstream.flatten(0, -2)
        return (
            _product(upstream, weight.T) if needed[0] else None,
            _product(rows.T, inputs.flatten(0, -2).T) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )
