"""Compute Q, K and V in one matmul, and a gated MLP's gate and up in another, while the weights are frozen.

The model's code stays as it is. Of the *siblings*, the layers that usually take the same input, the first that is
called computes the results of all, and the others return their columns of that product.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastragen.model.cpu_linear import frozen_product
from fastragen.model.hf.anatomy import language_model, overriding

_SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def sibling_layers(model: Any) -> Iterator[list[nn.Linear]]:
    """Yield each set of the language model's siblings. A layer that is wrapped, as by an adapter, is in none."""
    for module in language_model(model).modules():
        for names in _SIBLINGS:
            children = (module._modules.get(name) for name in names)
            layers = [layer for layer in children if type(layer) is nn.Linear and "forward" not in vars(layer)]
            if len(layers) > 1 and len({(layer.in_features, layer.weight.dtype) for layer in layers}) == 1:
                yield layers


def sibling_parameters(model: Any) -> Iterator[list[Tensor]]:
    """Yield the parameters that one matmul takes together: siblings' weights, and their biases if all have one."""
    for layers in sibling_layers(model):
        yield [layer.weight for layer in layers]
        if all(layer.bias is not None for layer in layers):
            yield [layer.bias for layer in layers]


def adjacent_like(tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    """Return empty tensors like these, which follow each other in one buffer."""
    rows = [len(tensor) for tensor in tensors]
    return torch.empty(sum(rows), *tensors[0].shape[1:], dtype=tensors[0].dtype, device=device).split(rows)


@torch.no_grad()
def make_adjacent(parameters: Sequence[Tensor]) -> None:
    """Move parameters into one buffer, with their values, unless they are in one."""
    if not _are_adjacent(parameters):
        for parameter, place in zip(parameters, adjacent_like(parameters, parameters[0].device), strict=True):
            parameter.data = place.copy_(parameter)


@contextmanager
def joining_projections(model: Any) -> Iterator[None]:
    """Inside, siblings share a matmul. The weights must not change meanwhile.

    On a GPU this takes only siblings whose weights are adjacent. The joint weight is then a view of them, which costs
    no memory, and which a CUDA graph can read for as long as it can read them.
    """
    joined = [layers for layers in sibling_layers(model) if _can_concatenate([layer.weight for layer in layers])]
    with ExitStack() as stack:
        for layers in joined:
            joint = _JointProjection(layers)
            for index, layer in enumerate(layers):
                stack.enter_context(overriding(layer, "forward", partial(joint.forward, index)))
        yield


def _are_adjacent(tensors: Sequence[Tensor]) -> bool:
    buffer = tensors[0].untyped_storage().data_ptr()
    offset = int(tensors[0].storage_offset())
    for tensor in tensors:
        if (tensor.untyped_storage().data_ptr(), tensor.storage_offset()) != (buffer, offset):
            return False
        offset += tensor.numel()
    return all(tensor.is_contiguous() for tensor in tensors)


def _can_concatenate(parameters: Sequence[Tensor]) -> bool:
    return parameters[0].is_cpu or _are_adjacent(parameters)


def _concatenated(parameters: Sequence[Tensor]) -> Tensor:
    """Return the parameters as one tensor, which is a view if they are adjacent."""
    tensors = [parameter.detach() for parameter in parameters]
    first = tensors[0]
    if _are_adjacent(tensors):
        return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())
    return torch.cat(tensors)


class _JointProjection:
    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._layers = layers
        self._widths = [len(layer.weight) for layer in layers]
        self._dtype = layers[0].weight.dtype
        biases = [layer.bias for layer in layers]
        bias = _concatenated(biases) if all(own is not None for own in biases) and _can_concatenate(biases) else None
        self._product = frozen_product(_concatenated([layer.weight for layer in layers]), bias)
        self._biases_to_add: Sequence[Tensor | None] = biases if bias is None else [None] * len(layers)
        # The latest product's columns that no layer has returned yet, and the input that they are for.
        self._waiting: dict[int, Tensor] = {}
        self._input: Callable[[], Tensor | None] = lambda: None
        self._input_version = 0

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        """Return what the layer of this index would."""
        if torch.is_grad_enabled():
            return self._alone(index, inputs)
        waiting = self._waiting
        version = 0 if inputs.is_inference() else inputs._version
        if index in waiting:
            columns = waiting.pop(index)
            if self._input() is not inputs or self._input_version != version:
                return self._alone(index, inputs)
        elif inputs.dtype != self._dtype or not inputs.numel() or torch.is_autocast_enabled("cpu"):
            return self._alone(index, inputs)
        else:
            waiting.update(enumerate(self._product(inputs).split_with_sizes(self._widths, -1)))
            # If a sibling is never called, its columns are freed along with the input.
            self._input = weakref.ref(inputs, lambda _: waiting.clear())
            self._input_version = version
            columns = waiting.pop(index)
        bias = self._biases_to_add[index]
        return columns if bias is None else columns + bias

    def _alone(self, index: int, inputs: Tensor) -> Tensor:
        layer = self._layers[index]
        return nn.functional.linear(inputs, layer.weight, layer.bias)
