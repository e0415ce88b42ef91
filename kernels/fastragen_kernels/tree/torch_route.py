"""Attention in PyTorch, a block at a time. The blocks' outputs are merged by their log-sum-exp.

Given the merged output and log-sum-exp, each block's gradients are exact by themselves, and only need adding up. On a
CPU a block goes to PyTorch's flash kernel. That takes no soft cap, so then, and on other devices, it is written out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastragen_kernels.devices import wide_dtype
from fastragen_kernels.tree.blocks import Block, Limits, plan_blocks
from fastragen_kernels.tree.sources import Attended, Options, Source

TILE_SIDE = {"cpu": 256, "gpu": 1024}
# What a call costs by itself, in multiply-adds that take as long.
_CALL_COST = {"cpu": 2_000_000, "gpu": 200_000_000}
_SOFTMAX_COST = 32  # for each score, likewise
_FEW_QUERIES = 128

# The public function returns no log-sum-exp.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class TorchRoute:
    """Inside, tensors are [heads, tokens, size], and log-sum-exps [heads, tokens]."""

    nats = 1.0

    def forward(self, query: Tensor, sources: Sequence[Source], options: Options) -> Attended:
        attend = _written_out if _holds_scores(query, options) else _with_flash
        output = torch.zeros_like(query, dtype=wide_dtype(query.dtype))
        normalizers = output.new_full((query.shape[1], len(query)), -torch.inf)
        if options.sinks is not None:
            normalizers.copy_(options.sinks[:, None])
        with torch.autocast(query.device.type, enabled=False):
            for source in sources:
                for block in _blocks(query, source, options):
                    part = attend(*_inputs(query, source, block), block, options)
                    _merge(_take(output, block.queries), normalizers[:, block.queries], *part)
        return Attended(output.to(query.dtype), normalizers)

    def backward(
        self,
        query: Tensor,
        sources: Sequence[Source],
        options: Options,
        attended: Attended,
        upstream: Tensor,
        gradients: Sequence[Tensor],
    ) -> Tensor:
        differentiate = _written_out_backward if _holds_scores(query, options) else _with_flash_backward
        dtype = wide_dtype(query.dtype)  # in 16 bits, the flash kernel would round its gradients as it sums them
        output = attended.output.to(dtype)
        upstream = upstream.to(dtype)
        d_query = torch.zeros_like(query, dtype=dtype)
        with torch.autocast(query.device.type, enabled=False):
            for source, (d_key, d_value) in zip(sources, gradients, strict=True):
                for block in _blocks(query, source, options):
                    own = Attended(_take(output, block.queries), attended.normalizers[:, block.queries])
                    queries, keys, values = (part.to(dtype) for part in _inputs(query, source, block))
                    parts = differentiate(queries, keys, values, own, _take(upstream, block.queries), block, options)
                    _take(d_query, block.queries).add_(parts[0])
                    _take(d_key, block.keys).add_(parts[1])
                    _take(d_value, block.keys).add_(parts[2])
        return d_query.to(query.dtype)


def _holds_scores(query: Tensor, options: Options) -> bool:
    return query.device.type != "cpu" or options.softcap is not None


def _merge(output: Tensor, normalizers: Tensor, part: Tensor, part_normalizers: Tensor) -> None:
    """Fold attention to further keys into `output` and `normalizers`."""
    share = (part_normalizers - normalizers).sigmoid_()
    output.lerp_(part.to(output.dtype), share[..., None])
    torch.logaddexp(normalizers, part_normalizers, out=normalizers)


def _blocks(query: Tensor, source: Source, options: Options) -> list[Block]:
    kind = "cpu" if query.device.type == "cpu" else "gpu"
    _, heads, size = query.shape
    call_cost = _CALL_COST[kind] // (heads * (2 * size + _SOFTMAX_COST))
    limits = Limits(call_cost, TILE_SIDE[kind], _holds_scores(query, options))
    return source.visibility.planned(plan_blocks, options.window, limits, wide_dtype(query.dtype))


def _inputs(query: Tensor, source: Source, block: Block) -> tuple[Tensor, Tensor, Tensor]:
    return _take(query, block.queries), _take(source.key, block.keys), _take(source.value, block.keys)


def _take(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    """[tokens, heads, size] -> [heads, rows, size]"""
    return (tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)).transpose(0, 1)


def _with_flash(query: Tensor, key: Tensor, value: Tensor, block: Block, options: Options) -> tuple[Tensor, Tensor]:
    heads, queries, size = query.shape
    mask = block.mask
    if queries <= _FEW_QUERIES and not block.is_causal:
        # The heads that share a key act as its queries, so that it is read once.
        query = query.reshape(len(key), -1, size)
        mask = None if mask is None else mask.repeat(heads // len(key), 1)
    output, normalizers = _flash(
        query[None], key[None], value[None], 0.0, block.is_causal, attn_mask=mask, scale=options.scale
    )
    return output.reshape(heads, queries, size), normalizers.reshape(heads, queries)


def _with_flash_backward(
    query: Tensor, key: Tensor, value: Tensor, attended: Attended, upstream: Tensor, block: Block, options: Options
) -> tuple[Tensor, ...]:
    batch = (tensor[None] for tensor in (upstream, query, key, value, *attended))
    gradients = _flash_backward(*batch, 0.0, block.is_causal, attn_mask=block.mask, scale=options.scale)
    return tuple(gradient[0] for gradient in gradients)


def _written_out(query: Tensor, key: Tensor, value: Tensor, block: Block, options: Options) -> tuple[Tensor, Tensor]:
    scores = _hide(_scores(query, key, options), block)
    normalizers = scores.logsumexp(2)
    weights = scores.sub_(normalizers[..., None]).exp_()
    return _times(weights, value.to(weights.dtype)), normalizers


def _written_out_backward(
    query: Tensor, key: Tensor, value: Tensor, attended: Attended, upstream: Tensor, block: Block, options: Options
) -> tuple[Tensor, ...]:
    scores = _scores(query, key, options)
    slope = options.scale if options.softcap is None else options.scale * (1 - (scores / options.softcap).square_())
    weights = _hide(scores, block).sub_(attended.normalizers[..., None]).exp_()
    mean = (upstream * attended.output).sum(2, keepdim=True)
    d_scores = _times(upstream, value.mT).sub_(mean).mul_(weights).mul_(slope)
    d_key = _by_key_head(d_scores, key).mT @ _by_key_head(query, key)
    d_value = _by_key_head(weights, key).mT @ _by_key_head(upstream, key)
    return _times(d_scores, key), d_key, d_value


def _scores(query: Tensor, key: Tensor, options: Options) -> Tensor:
    """[heads, queries, keys], in fp32 or wider."""
    dtype = wide_dtype(query.dtype)
    scores = _times(query.to(dtype) * options.scale, key.to(dtype).mT)
    return scores if options.softcap is None else scores.div_(options.softcap).tanh_().mul_(options.softcap)


def _hide(scores: Tensor, block: Block) -> Tensor:
    return scores if block.mask is None else scores.add_(block.mask)


def _times(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """Multiply each query head's matrix by that of its key head."""
    return (_by_key_head(of_queries, of_keys) @ of_keys).view(*of_queries.shape[:2], -1)


def _by_key_head(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """[heads, queries, n] -> [key heads, heads that share one × queries, n]"""
    return of_queries.reshape(len(of_keys), -1, of_queries.shape[2])
