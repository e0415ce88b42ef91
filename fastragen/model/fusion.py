"""`train.fuse_layers`: a decoder's norms, rotary embeddings and gated MLP activations, each as one kernel.

The kernels are compiled from the model's own code, so its variations carry over. Matmuls and attention stay as they
are, and with them adapters, hooks and sharding.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from fastragen.model.anatomy import first_set, language_model, with_globals
from fastragen.model.compiled import Function, RowFunction

_ROTARY = "apply_rotary_pos_emb"

Fused = Callable[..., tuple[Tensor, ...]]  # as a RowFunction is called
Fuse = Callable[[str, Function], Fused]


def fuse_layers(model: Any, compiles: bool = True) -> None:
    """Fuse a model's layers in place. The probe says whether that suits it, by trying this without `compiles`."""
    fuse: Fuse = RowFunction if compiles else _uncompiled
    for module in language_model(model).modules():
        if is_fusable_norm(module):
            kind: Any = type(module)
            module.forward = partial(_norm, _fused_norm(fuse, kind, *_norm_settings(module)), module)
        elif is_gated_mlp(module) and (activation := _activation_name(module)):
            module.forward = partial(_gated_mlp, _fused_gate(fuse, activation), module)
        elif _has_fusable_rotary(forward := inspect.unwrap(type(module).forward)):
            module.forward = MethodType(_with_fused_rotary(fuse, forward), module)


def _uncompiled(_: str, function: Function) -> Fused:
    def call(rows: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        return function(*rows, *weights)

    return call


def is_fusable_norm(module: nn.Module) -> bool:
    """Whether this is a norm written out in Python, with or without a gate. PyTorch's own are one kernel already."""
    return type(module).__name__.endswith(("Norm", "NormGated")) and not type(module).__module__.startswith("torch.")


def is_gated_mlp(module: nn.Module) -> bool:
    """Whether this is a dense MLP with a gate.

    A mixture's experts have the same names, but for parameters and not for layers.
    """
    return any(isinstance(getattr(module, name, None), nn.Module) for name in ("gate_proj", "gate_up_proj"))


def _norm_settings(module: nn.Module) -> tuple[tuple, tuple]:
    """All that tells a norm from another of its class: its plain attributes, and its parameters' shapes."""
    attributes = [(name, value) for name, value in vars(module).items() if isinstance(value, int | float | str)]
    shapes = [(name, parameter.shape) for name, parameter in module.named_parameters()]
    return tuple(item for item in attributes if not item[0].startswith(("_", "training"))), tuple(shapes)


@cache
def _fused_norm(fuse: Fuse, kind: Any, attributes: tuple, shapes: tuple) -> Fused:
    blank = kind.__new__(kind)
    nn.Module.__init__(blank)
    vars(blank).update(attributes)
    for name, shape in shapes:
        blank.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta")))
    names = [name for name, _ in shapes]

    def norm(*tensors: Tensor) -> tuple[Tensor]:
        rows = len(tensors) - len(names)
        return (torch.func.functional_call(blank, dict(zip(names, tensors[rows:], strict=True)), tensors[:rows]),)

    return fuse("norm", norm)


def _norm(fused: Fused, module: Any, *inputs: Tensor) -> Tensor:
    """The `inputs` are the hidden states, and any gate."""
    hidden = inputs[0]
    if hidden.ndim == 4 and hidden.stride(1) < hidden.stride(2):  # heads before tokens, which is only a view
        return _norm(fused, module, *(tensor.transpose(1, 2) for tensor in inputs)).transpose(1, 2)
    weights = list(module.parameters())
    row = hidden.shape[-weights[0].ndim if weights else -1 :]
    (rows,) = fused([tensor.reshape(-1, *row) for tensor in inputs], weights)
    return rows.view(hidden.shape)


def _activation_name(module: nn.Module) -> str | None:
    return first_set(getattr(module, "config", None), "hidden_activation", "hidden_act")


@cache
def _fused_gate(fuse: Fuse, activation_name: str) -> Fused:
    activation = ACT2FN[activation_name]

    def gate(*projections: Tensor) -> tuple[Tensor]:
        gate, up = projections if len(projections) == 2 else projections[0].chunk(2, -1)
        return (activation(gate) * up,)

    return fuse("gated activation", gate)


def _gated_mlp(fused: Fused, module: Any, hidden: Tensor) -> Tensor:
    layers = [module.gate_proj, module.up_proj] if hasattr(module, "gate_proj") else [module.gate_up_proj]
    (rows,) = fused([layer(hidden).flatten(0, -2) for layer in layers])
    return module.down_proj(rows.view(*hidden.shape[:-1], rows.shape[-1]))


def _has_fusable_rotary(forward: Any) -> bool:
    """Whether this calls the usual function, which rotates queries and keys together."""
    if _ROTARY not in forward.__code__.co_names:
        return False
    return list(inspect.signature(_rotary_of(forward)).parameters)[:4] == ["q", "k", "cos", "sin"]


def _rotary_of(forward: Any) -> Any:
    """Return the rotary function that an attention layer calls. The `kernels` package wraps it in a module."""
    rotary = forward.__globals__[_ROTARY]
    if isinstance(rotary, nn.Module):
        return inspect.getclosurevars(type(rotary).forward).nonlocals.get("func", rotary)
    return rotary


@cache
def _with_fused_rotary(fuse: Fuse, forward: Any) -> Callable[..., Any]:
    """A copy of an attention layer's `forward` that calls a fused rotary function."""
    original = _rotary_of(forward)

    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        rotated = original(_heads_first(query), _heads_first(key), cos[None], sin[None])
        return tuple(_tokens_first(tensor).contiguous() for tensor in rotated)

    fused = fuse("rotary embedding", rotate)

    def apply(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        rotated = fused([_tokens_first(query), _tokens_first(key), cos.squeeze(0), sin.squeeze(0)])
        return tuple(map(_heads_first, rotated))

    return with_globals(forward, {_ROTARY: apply})


def _heads_first(tensor: Tensor) -> Tensor:
    """[tokens, heads, size] -> [1, heads, tokens, size]"""
    return tensor.transpose(0, 1).unsqueeze(0)


def _tokens_first(tensor: Tensor) -> Tensor:
    """[1, heads, tokens, size] -> [tokens, heads, size]. Unlike an index, `squeeze` has a gradient that is no copy."""
    return tensor.squeeze(0).transpose(0, 1)
