"""Launch the kernels of attention over a forest, for one source of keys at a time. Importing this needs Triton.

Queries, keys, values and their gradients are contiguous [tokens, heads, size]. `normalizers` and `means` are fp32
[heads, queries]. `visits` is int32, and lists the tiles that each program goes through: program p takes those in
`visits[visits[2p] : visits[2p + 1]]` without a mask, and those from there up to `visits[2p + 2]` with one.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fastragen_kernels.head.triton_backend import tiles
from fastragen_kernels.tree.attention_kernels import (
    attention_kernel,
    key_gradients_kernel,
    merge_kernel,
    query_gradients_kernel,
)
from fastragen_kernels.triton_runtime import on_device_of

_NO_WINDOW = 2**30
_MERGED_QUERIES = 32
_ENOUGH_PROGRAMS = 512  # a few for each multiprocessor, so that uneven ones even out


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class AttentionTiles(NamedTuple):
    forward: Tile
    query_gradients: Tile
    key_gradients: Tile


# By the widest head that they serve. Hopper and its successors in data centres have 227 KiB of shared memory.
_ROOMY = {
    128: AttentionTiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3)),
    256: AttentionTiles(Tile(128, 32, 8, 2), Tile(64, 32, 8, 2), Tile(32, 32, 8, 2)),
    512: AttentionTiles(Tile(32, 32, 8, 2), Tile(32, 32, 8, 2), Tile(32, 16, 8, 2)),
}
# These fit in 64 KiB.
_TIGHT = {
    128: AttentionTiles(Tile(64, 32, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    256: AttentionTiles(Tile(32, 32, 4, 1), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
}
_FP32 = {64: AttentionTiles(Tile(32, 16, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1))}
_SMALLEST = AttentionTiles(*[Tile(16, 16, 8, 1)] * 3)


class Keys(NamedTuple):
    key: Tensor
    value: Tensor
    # int32, end to end: each key's first query, the query after each key's last, the keys' positions, the queries'.
    mask: Tensor


def attention_tiles(query: Tensor) -> AttentionTiles:
    if query.element_size() == 4:
        table = _FP32
    else:
        table = _ROOMY if tiles.chip_of(query.device) in ("sm90", "sm100") else _TIGHT
    return next((found for widest, found in table.items() if query.shape[2] <= widest), _SMALLEST)


def add_attention(
    query: Tensor,
    keys: Keys,
    visits: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    output: Tensor,
    normalizers: Tensor,
    is_first: bool,
) -> None:
    """Take these keys into the softmax that `output` and `normalizers` hold, or start it. The latter are in base 2."""
    tile = attention_tiles(query).forward
    with on_device_of(query):
        attention_kernel[triton.cdiv(len(query), tile.queries), query.shape[1]](
            query,
            *keys,
            visits,
            output,
            normalizers,
            earlier_count=0 if is_first else len(query),
            **_common(query, keys, tile, scale, window, softcap),
        )


def merge_attention(output: Tensor, normalizers: Tensor, part: Tensor, part_normalizers: Tensor, offset: int) -> None:
    """Take in what another kernel found for the queries from `offset` on. Its log-sum-exps are in nats."""
    count, heads, size = part.shape
    with on_device_of(output):
        merge_kernel[triton.cdiv(count, _MERGED_QUERIES), heads](
            *(output, normalizers, part.contiguous(), part_normalizers.contiguous(), offset, count, len(output)),
            *(heads, size, padded_size(part), _MERGED_QUERIES),
            enable_fp_fusion=True,
        )


def add_query_gradients(
    query: Tensor,
    keys: Keys,
    visits: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    output: Tensor,
    normalizers: Tensor,
    upstream: Tensor,
    means: Tensor,
    d_query: Tensor,
    is_first: bool,
) -> None:
    """Add these keys' part to `d_query`, or start it. This also fills `means`, which the keys' gradients need."""
    tile = attention_tiles(query).query_gradients
    with on_device_of(query):
        query_gradients_kernel[triton.cdiv(len(query), tile.queries), query.shape[1]](
            query,
            *keys,
            visits,
            output,
            normalizers,
            upstream,
            means,
            d_query,
            earlier_count=0 if is_first else len(query),
            **_common(query, keys, tile, scale, window, softcap),
        )


def add_key_gradients(
    query: Tensor,
    keys: Keys,
    visits: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    normalizers: Tensor,
    upstream: Tensor,
    means: Tensor,
    gradients: Tensor,
) -> None:
    """Add the gradients of the keys and of the values to `gradients`, which is fp32 [2, keys, key heads, size].

    Few keys would leave most of a GPU idle, so then the query heads that share a key are split among programs.
    """
    tile = attention_tiles(query).key_gradients
    key_count, key_heads, _ = keys.key.shape
    key_tiles = triton.cdiv(key_count, tile.keys)
    splits = min(query.shape[1] // key_heads, triton.cdiv(_ENOUGH_PROGRAMS, key_tiles * key_heads))
    parts = torch.empty(splits, *gradients.shape, dtype=torch.float32, device=query.device)
    with on_device_of(query):
        key_gradients_kernel[key_tiles, key_heads, splits](
            query,
            *keys,
            visits,
            normalizers,
            upstream,
            means,
            parts,
            **_common(query, keys, tile, scale, window, softcap),
        )
    gradients += parts[0] if splits == 1 else parts.sum(0)


def padded_size(query: Tensor) -> int:
    return max(16, triton.next_power_of_2(query.shape[2]))


def fp32_precision(query: Tensor) -> str:
    return tiles.TILES[tiles.chip_of(query.device)].fp32.precision


def _common(
    query: Tensor, keys: Keys, tile: Tile, scale: float, window: int | None, softcap: float | None
) -> dict[str, Any]:
    return {
        "query_count": len(query),
        "key_count": len(keys.key),
        "scale": float(scale),
        "window": window or _NO_WINDOW,
        "SOFTCAP": softcap,
        "HEADS": query.shape[1],
        "KEY_HEADS": keys.key.shape[1],
        "SIZE": query.shape[2],
        "BLOCK_SIZE": padded_size(query),
        "BLOCK_QUERIES": tile.queries,
        "BLOCK_KEYS": tile.keys,
        "PRECISION": fp32_precision(query),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
    }
