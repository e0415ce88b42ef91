"""`train.fuse_layers`: a decoder's norms, rotary embeddings and gated MLP activations, each compiled as one kernel.

A function gets one forward graph, which serves training, scoring and decoding alike, and a backward graph that
recomputes what it needs from the inputs. So nothing but the inputs is saved, and there is little to compile. The native
engine adds a forward graph for each function that it gives columns of a joint product.

The kernels are compiled from the model's own code, so its variations carry over. Matmuls and attention stay as they
are, and with them adapters, hooks and sharding.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from fastragen.errors import RunError
from fastragen.model.accuracy import compare
from fastragen.model.hf.anatomy import first_set, language_model, with_globals

Function = Callable[..., tuple[Tensor, ...]]

ADVICE = "Set train.fuse_layers=false, and please report this with your device and versions."
# Inductor tunes its kernels for the first size that it sees, so that should be a usual one.
USUAL_ROWS = 4096
_INDUCTOR_OPTIONS: dict[str, Any] = {
    "triton.mix_order_reduction": False,  # it holds for some numbers of rows only, so others would recompile
    "force_pointwise_cat": True,  # so that a rotary embedding's two halves are never written out
    "compile_threads": 1,  # a few small kernels do not repay a pool of processes on every rank
}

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


@contextmanager
def reading_columns_in_place() -> Iterator[None]:
    """Inside, a pass without gradients does not copy inputs that are some columns of a wider tensor.

    That takes graphs of their own. Scoring does without, so that it gives the same bits as a pass with gradients.
    """
    before = RowFunction.reads_columns
    RowFunction.reads_columns = True
    try:
        yield
    finally:
        RowFunction.reads_columns = before


def is_fusable_norm(module: nn.Module) -> bool:
    """Whether this is a norm written out in Python, with or without a gate. PyTorch's own are one kernel already."""
    return type(module).__name__.endswith(("Norm", "NormGated")) and not type(module).__module__.startswith("torch.")


def is_gated_mlp(module: nn.Module) -> bool:
    """Whether this is a dense MLP with a gate.

    A mixture's experts have the same names, but for parameters and not for layers.
    """
    return any(isinstance(getattr(module, name, None), nn.Module) for name in ("gate_proj", "gate_up_proj"))


def _uncompiled(_: str, function: Function) -> Fused:
    def call(rows: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        return function(*rows, *weights)

    return call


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
    if RowFunction.reads_columns and hidden.ndim == 4 and not hidden.is_contiguous():
        row = hidden.shape[2:]  # a row for each token, as one for each head would take a copy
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


class RowFunction:
    """Calls `function(*rows, *weights)`, compiled. The first dimension of `rows` and of the results may vary."""

    reads_columns = False  # see `reading_columns_in_place`

    def __init__(self, name: str, function: Function) -> None:
        self.name = name
        self.function = function
        self._graphs: dict[Hashable, Function] = {}
        self._on_columns: dict[tuple[_Place, ...], RowFunction] = {}

    def __call__(self, rows: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        if len(rows[0]) < 2:  # torch.compile would make separate graphs for these sizes
            return self.function(*rows, *weights)
        if self.reads_columns and not torch.is_grad_enabled() and any(map(_is_columns, rows)):
            # The graph takes the wider tensors and cuts them itself, so that its strides are constants.
            matrices, places = _matrices_holding(rows)
            if places not in self._on_columns:
                self._on_columns[places] = RowFunction(self.name, partial(_on_columns, self.function, places))
            return self._on_columns[places].run([*matrices, *map(Tensor.contiguous, weights)], len(matrices))
        inputs = [tensor.contiguous() for tensor in (*rows, *weights)]
        if torch.is_grad_enabled():
            return _Differentiable.apply(self, len(rows), *inputs)
        return self.run(inputs, len(rows))

    def run(self, inputs: Sequence[Tensor], row_count: int, wanted: tuple[bool, ...] = ()) -> tuple[Tensor, ...]:
        """Run the forward graph, or the backward graph for the `wanted` inputs. The first `row_count` hold rows."""
        shapes = tuple(tensor.shape[1:] if index < row_count else tensor.shape for index, tensor in enumerate(inputs))
        key = shapes, tuple(tensor.dtype for tensor in inputs), inputs[0].device, wanted
        if key not in self._graphs:
            function = partial(_gradients, self.function, wanted) if wanted else self.function
            name = f"The fused {self.name}'s backward pass" if wanted else f"The fused {self.name}"
            self._graphs[key] = _compile_and_check(name, function, inputs, row_count)
        plain = [_plain(tensor) for tensor in inputs]
        for rows in plain[:row_count]:  # if a setting of PyTorch's forces a recompile, one more graph is enough
            torch._dynamo.mark_dynamic(rows, 0)
        try:
            return self._graphs[key](*plain)
        except torch._dynamo.exc.FailOnRecompileLimitHit as error:
            raise RunError(f"The fused {self.name} has had to be compiled again and again.\n{ADVICE}") from error


class _Place(NamedTuple):
    """The columns that a tensor takes up in one of several matrices."""

    matrix: int
    start: int
    row_shape: tuple[int, ...]


def _is_columns(tensor: Tensor) -> bool:
    """Whether this is some columns of a contiguous matrix that begins where its storage does."""
    if tensor.is_contiguous() or not tensor[0].is_contiguous():
        return False
    width = tensor.stride(0)
    is_stored = len(tensor) * width * tensor.element_size() <= tensor.untyped_storage().nbytes()
    return is_stored and int(tensor.storage_offset()) + math.prod(tensor.shape[1:]) <= width


def _matrices_holding(tensors: Sequence[Tensor]) -> tuple[list[Tensor], tuple[_Place, ...]]:
    """Return contiguous matrices, each once, and the place of each tensor in them."""
    matrices: dict[Hashable, Tensor] = {}
    places = []
    for tensor in tensors:
        if _is_columns(tensor):
            start = int(tensor.storage_offset())
            matrix = tensor.as_strided((len(tensor), tensor.stride(0)), (tensor.stride(0), 1), 0)
        else:
            start = 0
            matrix = tensor.contiguous().flatten(1)
        key = matrix.data_ptr(), matrix.shape
        matrices.setdefault(key, matrix)
        places.append(_Place(list(matrices).index(key), start, tuple(tensor.shape[1:])))
    return list(matrices.values()), tuple(places)


def _on_columns(function: Function, places: Sequence[_Place], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Call `function` on these places of the first `tensors`, and on the other tensors, which are its weights."""
    rows = [tensors[matrix].narrow(1, start, math.prod(shape)).unflatten(1, shape) for matrix, start, shape in places]
    return function(*rows, *tensors[1 + max([place.matrix for place in places]) :])


def _plain(tensor: Tensor) -> Tensor:
    """Return the same memory as an ordinary tensor, like the samples that the graph was compiled for.

    torch.compile would otherwise recompile for a parameter, a view, or an odd stride in a dimension of size 1.
    """
    return tensor.view(-1).view(tensor.shape).detach()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: RowFunction, row_count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.function = function
        context.row_count = row_count
        context.save_for_backward(*inputs)
        return function.run(inputs, row_count)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        wanted = context.needs_input_grad[2:]
        inputs = [*(gradient.contiguous() for gradient in upstream), *context.saved_tensors]
        gradients = iter(context.function.run(inputs, len(upstream) + context.row_count, wanted))
        return None, None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


def _gradients(function: Function, wanted: tuple[bool, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of the `wanted` inputs.

    `tensors` are the gradients of the function's results, and then its inputs.
    """
    upstream = tensors[: -len(wanted)]
    inputs = tensors[-len(wanted) :]
    gradients = torch.func.vjp(function, *inputs)[1](upstream)
    return tuple(gradients[index].contiguous() for index, is_wanted in enumerate(wanted) if is_wanted)


def _compile_and_check(name: str, function: Function, inputs: Sequence[Tensor], row_count: int) -> Function:
    """Compile for tensors like `inputs`, and compare the result with the plain function's, in fp32."""
    device = inputs[0].device
    compiled = compile_function(function)
    draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)

    def run(graph: Function, samples: list[Tensor]) -> dict[str, Tensor]:
        return {f"result {index}": result for index, result in enumerate(graph(*samples), 1)}

    for rows in (USUAL_ROWS, 19):
        samples = [draw(rows, *like.shape[1:], dtype=like.dtype) for like in inputs[:row_count]]
        for sample in samples:
            torch._dynamo.mark_dynamic(sample, 0)
        samples += [draw(like.shape, dtype=like.dtype) for like in inputs[row_count:]]
        expected = run(function, [sample.float() for sample in samples])
        compare(name, partial(run, compiled, samples), expected, ADVICE)
    return compiled


def compile_function(function: Function) -> Function:
    def graph(*tensors: Tensor) -> tuple[Tensor, ...]:
        return function(*tensors)

    # torch.compile keeps its graphs on the code object, and allows only a few, so each gets a copy.
    own = FunctionType(graph.__code__.replace(), graph.__globals__, closure=graph.__closure__)
    options = _INDUCTOR_OPTIONS | {"guard_filter_fn": _guard_inputs_only}
    return torch.compile(own, fullgraph=True, dynamic=False, options=options)


def _guard_inputs_only(guards: Sequence[Any]) -> list[bool]:
    """Keep a graph valid when globals change, as PyTorch's pytree registry does whenever a task imports a model."""
    return [not (guard.is_global or "__import__" in guard.name) for guard in guards]
