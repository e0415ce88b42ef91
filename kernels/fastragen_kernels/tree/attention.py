"""`tree_attention`, as PyTorch operators, which `torch.compile` calls without tracing into them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastragen_kernels.arguments import check_floats, check_positive, check_tensors
from fastragen_kernels.devices import uses_triton, wide_dtype
from fastragen_kernels.tree.plan import TreePlan, arrangement_of
from fastragen_kernels.tree.routes import choose_route
from fastragen_kernels.tree.sources import Attended, Options, Source, blank_gradients, sink_gradients

_WIDEST_TRITON_HEAD = 512
_LONGEST_WINDOW = 2**30  # the kernels take 32-bit integers


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    parents: Tensor | Sequence[int] | TreePlan,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attention in which token i sees itself and its ancestors. `parents[i]` is less than i, or -1 for a root.

    `query` and the result are [tokens, heads, size], and `key` and `value` [tokens, key heads, size]. A score is
    `scale × query · key`, by default with a scale of 1 / √size, and then `softcap × tanh(score / softcap)`. Under a
    `window`, a token sees that many tokens of its path, itself among them. `sinks` is [heads]: the score of a further
    key that all tokens see, and whose value is 0. Gradients reach `query`, `key`, `value` and `sinks`.
    """
    query, key, value = _checked(query, key, value, sinks)
    if isinstance(parents, TreePlan):
        parents = parents._parents
    elif torch.compiler.is_compiling():  # the operator checks and plans by itself
        parents = torch.as_tensor(parents)
    else:
        parents = TreePlan(parents)._parents
    if parents.shape != query.shape[:1]:
        raise ValueError(f"parents has shape {tuple(parents.shape)}, but there are {len(query)} tokens")
    for name, number in (("scale", scale), ("softcap", softcap)):
        if number is not None:
            check_positive(name, number)
    if window is not None and (isinstance(window, bool) or not isinstance(window, int) or window < 1):
        raise ValueError(f"window must be a positive integer or None, not {window!r}")
    size = query.shape[2]
    if uses_triton(backend, query.device, query.dtype) and size > _WIDEST_TRITON_HEAD:
        raise ValueError(
            f"the Triton kernels take heads of up to {_WIDEST_TRITON_HEAD}; use backend 'torch' for {size}"
        )
    scale = 1 / math.sqrt(size) if scale is None else float(scale)
    window = None if window is None else min(window, _LONGEST_WINDOW)
    return _forward(query, key, value, sinks, parents, scale, window, softcap and float(softcap), backend)[0]


def _checked(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs in one dtype, by autocast's rule if that is on."""
    tensors = {"query": query, "key": key, "value": value} | ({} if sinks is None else {"sinks": sinks})
    check_tensors(**tensors)
    check_floats(**tensors)
    if query.ndim != 3 or key.ndim != 3 or key.shape != value.shape or key.shape[::2] != query.shape[::2]:
        raise ValueError(
            f"query must be [tokens, heads, size], and key and value [tokens, key heads, size], but they are "
            f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        )
    heads, key_heads = query.shape[1], key.shape[1]
    if 0 in (heads, key_heads, query.shape[2]) or heads % key_heads:
        raise ValueError(f"{heads} query heads of size {query.shape[2]} cannot share {key_heads} key heads equally")
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}, but there are {heads} heads")
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        return query.to(dtype), key.to(dtype), value.to(dtype)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}; cast them to one dtype"
        )
    return query, key, value


_PLANS_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("fastragen::tree_attention", mutates_args=(), tags=_PLANS_ON_THE_HOST)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    parents: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the route's normalizers in depth-first order."""
    if not len(query):
        return _results_like(query)
    tree = arrangement_of(parents, query.device)
    source = Source(tree.arranged(key), tree.arranged(value), tree.visibility)
    route = choose_route(backend, query.device, query.dtype)
    output, normalizers = route.forward(tree.arranged(query), [source], Options(scale, window, softcap, sinks))
    return tree.restored(output), normalizers


@torch.library.custom_op("fastragen::tree_attention_backward", mutates_args=(), tags=_PLANS_ON_THE_HOST)
def _backward(
    upstream: Tensor,
    output: Tensor,
    normalizers: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    parents: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    backend: str,
) -> list[Tensor]:
    """Return the gradients of the query, key and value, and of any sinks."""
    if not len(query):
        return [gradient.zero_() for gradient in _gradients_like(query, key, value, sinks)]
    tree = arrangement_of(parents, query.device)
    upstream, output, query, key, value = map(tree.arranged, (upstream, output, query, key, value))
    route = choose_route(backend, query.device, query.dtype)
    sources, options = [Source(key, value, tree.visibility)], Options(scale, window, softcap, sinks)
    attended = Attended(output, normalizers)
    sums = blank_gradients(len(key), key)
    d_query = route.backward(query, sources, options, attended, upstream, [sums])
    # An operator's results may not share memory.
    gradients = [tree.restored(own) for own in (d_query, *(part.to(key.dtype, copy=True) for part in sums))]
    return gradients if sinks is None else [*gradients, sink_gradients(route, sinks, attended, upstream)]


def _results_like(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=wide_dtype(query.dtype))


def _gradients_like(*inputs: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward(upstream, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (9 - len(gradients))


_forward.register_fake(_results_like)
_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_fake(lambda *arguments: _gradients_like(*arguments[3:7]))
