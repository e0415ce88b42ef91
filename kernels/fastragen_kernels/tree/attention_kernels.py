"""Flash attention in which each key is seen by a range of queries, as in a forest that is listed depth first.

The backward pass is two kernels, one over queries and one over keys, so that no program adds to another's results.
"""

import math

import triton
import triton.language as tl

from fastragen_kernels.triton_runtime import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
_LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum of a query that has seen no key yet. It is finite, so that subtracting it gives no NaN.
NO_PEAK = tl.constexpr(-1e30)
_SIZES = ["query_count", "key_count", "window"]  # a new one must not compile the kernel again


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    left = left.to(right.dtype)
    if _INTERPRETED:  # its bf16 dot is silently wrong
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def _cells(
    base: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of one head's rows from `start` on, in a [count, HEADS, SIZE] tensor, and which of them exist."""
    rows = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    corner = base + (start.to(tl.int64) * HEADS + head) * SIZE
    return corner + (rows * (HEADS * SIZE) + dims), (rows < count - start) & (dims < SIZE)


@triton.jit
def _load(
    base: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    cells, exist = _cells(base, start, count, head, ROWS, HEADS, SIZE, BLOCK_SIZE)
    return tl.load(cells, exist, 0.0)


@triton.jit
def _scores(
    left: tl.tensor, right: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores of each left row with each right row, in base 2, and the soft cap's slope there."""
    products = dot(left, tl.trans(right), None, PRECISION)
    if SOFTCAP is None:
        scores = products * (scale * _LOG2_E)
        slope = 1.0
    else:
        tanh = 2 * tl.sigmoid(products * (scale * (2 / SOFTCAP))) - 1
        scores = tanh * (SOFTCAP * _LOG2_E)
        slope = 1 - tanh * tanh
    return scores, slope


@triton.jit
def _is_seen(
    mask: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    window: tl.tensor,
) -> tl.tensor:
    """`queries` and `keys` are a row and a column of indices, either way round. No query sees a key past the last."""
    first = tl.load(mask + keys, keys < key_count, 0)
    stop = tl.load(mask + key_count + keys, keys < key_count, 0)
    key_depths = tl.load(mask + 2 * key_count + keys, keys < key_count, 0)
    query_depths = tl.load(mask + 3 * key_count + queries, queries < query_count, 0)
    return (first <= queries) & (queries < stop) & (query_depths - window < key_depths)


@triton.jit(do_not_specialize=[*_SIZES, "earlier_count"])
def attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    visits: tl.tensor,
    output: tl.tensor,
    normalizers: tl.tensor,
    earlier_count: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes a tile of queries and one head. The first `earlier_count` queries have results to go on from."""
    start = tl.program_id(0) * BLOCK_QUERIES
    head = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    queries = start + tl.arange(0, BLOCK_QUERIES)
    normalizers += head * query_count + queries
    bounds = visits + 2 * tl.program_id(0)
    q = _load(query, start, query_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
    result = _load(output, start, earlier_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE).to(tl.float32)
    peak = tl.load(normalizers, queries < earlier_count, NO_PEAK)
    total = tl.full([BLOCK_QUERIES], 1, tl.float32)
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(bounds + MASKED), tl.load(bounds + MASKED + 1)):
            key_start = tl.load(visits + visit) * BLOCK_KEYS
            k = _load(key, key_start, key_count, key_head, BLOCK_KEYS, KEY_HEADS, SIZE, BLOCK_SIZE)
            v = _load(value, key_start, key_count, key_head, BLOCK_KEYS, KEY_HEADS, SIZE, BLOCK_SIZE)
            scores, _ = _scores(q, k, scale, SOFTCAP, PRECISION)
            if MASKED:
                keys = key_start + tl.arange(0, BLOCK_KEYS)
                is_seen = _is_seen(mask, queries[:, None], keys[None, :], query_count, key_count, window)
                scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            result = dot(weights, v, result * decay[:, None], PRECISION)
            total = total * decay + tl.sum(weights, 1)
            peak = new_peak
    cells, exist = _cells(output, start, query_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
    # Other threads of this program read the earlier results too, and may have had no tile to wait at since.
    tl.debug_barrier()
    tl.store(cells, (result / total[:, None]).to(output.dtype.element_ty), exist)
    tl.store(normalizers, peak + tl.log2(total), queries < query_count)


@triton.jit(do_not_specialize=[*_SIZES, "earlier_count"])
def query_gradients_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    visits: tl.tensor,
    output: tl.tensor,
    normalizers: tl.tensor,
    upstream: tl.tensor,
    means: tl.tensor,
    d_query: tl.tensor,
    earlier_count: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes a tile of queries and one head. A query's mean is that of its weights' gradients."""
    start = tl.program_id(0) * BLOCK_QUERIES
    head = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    queries = start + tl.arange(0, BLOCK_QUERIES)
    bounds = visits + 2 * tl.program_id(0)
    q = _load(query, start, query_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
    d_out = _load(upstream, start, query_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
    out = _load(output, start, query_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
    mean = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(means + head * query_count + queries, mean, queries < query_count)
    normalizer = tl.load(normalizers + head * query_count + queries, queries < query_count, 0.0)
    d_q = tl.zeros([BLOCK_QUERIES, BLOCK_SIZE], tl.float32)
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(bounds + MASKED), tl.load(bounds + MASKED + 1)):
            key_start = tl.load(visits + visit) * BLOCK_KEYS
            k = _load(key, key_start, key_count, key_head, BLOCK_KEYS, KEY_HEADS, SIZE, BLOCK_SIZE)
            v = _load(value, key_start, key_count, key_head, BLOCK_KEYS, KEY_HEADS, SIZE, BLOCK_SIZE)
            scores, slope = _scores(q, k, scale, SOFTCAP, PRECISION)
            if MASKED:
                keys = key_start + tl.arange(0, BLOCK_KEYS)
                is_seen = _is_seen(mask, queries[:, None], keys[None, :], query_count, key_count, window)
                scores = tl.where(is_seen, scores, float("-inf"))
            weights = tl.exp2(scores - normalizer[:, None])
            d_weights = dot(d_out, tl.trans(v), None, PRECISION)
            d_q = dot(weights * (d_weights - mean[:, None]) * slope, k, d_q, PRECISION)
    earlier = _load(d_query, start, earlier_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
    cells, exist = _cells(d_query, start, query_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
    tl.debug_barrier()  # a small tile is read by several threads, and written by one
    tl.store(cells, (d_q * scale + earlier).to(d_query.dtype.element_ty), exist)


@triton.jit(do_not_specialize=_SIZES)
def key_gradients_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    visits: tl.tensor,
    normalizers: tl.tensor,
    upstream: tl.tensor,
    means: tl.tensor,
    parts: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes a tile of keys, one key head and some of its query heads. Its scores are [keys, queries]."""
    key_start = tl.program_id(0) * BLOCK_KEYS
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    keys = key_start + tl.arange(0, BLOCK_KEYS)
    bounds = visits + 2 * tl.program_id(0)
    k = _load(key, key_start, key_count, key_head, BLOCK_KEYS, KEY_HEADS, SIZE, BLOCK_SIZE)
    v = _load(value, key_start, key_count, key_head, BLOCK_KEYS, KEY_HEADS, SIZE, BLOCK_SIZE)
    d_k = tl.zeros([BLOCK_KEYS, BLOCK_SIZE], tl.float32)
    d_v = tl.zeros([BLOCK_KEYS, BLOCK_SIZE], tl.float32)
    for member in range(split, HEADS // KEY_HEADS, tl.num_programs(2)):
        head = key_head * (HEADS // KEY_HEADS) + member
        for MASKED in tl.static_range(2):
            for visit in range(tl.load(bounds + MASKED), tl.load(bounds + MASKED + 1)):
                start = tl.load(visits + visit) * BLOCK_QUERIES
                queries = start + tl.arange(0, BLOCK_QUERIES)
                q = _load(query, start, query_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
                d_out = _load(upstream, start, query_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
                normalizer = tl.load(normalizers + head * query_count + queries, queries < query_count, 0.0)
                mean = tl.load(means + head * query_count + queries, queries < query_count, 0.0)
                scores, slope = _scores(k, q, scale, SOFTCAP, PRECISION)
                if MASKED:
                    is_seen = _is_seen(mask, queries[None, :], keys[:, None], query_count, key_count, window)
                    scores = tl.where(is_seen, scores, float("-inf"))
                weights = tl.exp2(scores - normalizer[None, :])
                d_v = dot(weights, d_out, d_v, PRECISION)
                d_weights = dot(v, tl.trans(d_out), None, PRECISION)
                d_k = dot(weights * (d_weights - mean[None, :]) * slope, q, d_k, PRECISION)
    elements = key_count.to(tl.int64) * (KEY_HEADS * SIZE)
    parts += 2 * split * elements
    cells, exist = _cells(parts, key_start, key_count, key_head, BLOCK_KEYS, KEY_HEADS, SIZE, BLOCK_SIZE)
    tl.store(cells, d_k * scale, exist)
    tl.store(cells + elements, d_v, exist)


@triton.jit(do_not_specialize=["offset", "part_count", "query_count"])
def merge_kernel(
    output: tl.tensor,
    normalizers: tl.tensor,
    part: tl.tensor,
    part_normalizers: tl.tensor,
    offset: tl.tensor,
    part_count: tl.tensor,
    query_count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    """A program takes a tile of the part's queries and one head. The part's normalizers are in nats."""
    start = tl.program_id(0) * BLOCK_QUERIES
    head = tl.program_id(1)
    queries = start + tl.arange(0, BLOCK_QUERIES)
    normalizers += head * query_count + offset + queries
    old = tl.load(normalizers, queries < part_count, 0.0)
    new = tl.load(part_normalizers + head * part_count + queries, queries < part_count, 0.0) * _LOG2_E
    peak = tl.maximum(old, new)
    old_weight = tl.exp2(old - peak)
    new_weight = tl.exp2(new - peak)
    total = old_weight + new_weight
    cells, exist = _cells(output, offset + start, offset + part_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE)
    added = _load(part, start, part_count, head, BLOCK_QUERIES, HEADS, SIZE, BLOCK_SIZE).to(tl.float32)
    result = tl.load(cells, exist, 0.0).to(tl.float32) * old_weight[:, None] + added * new_weight[:, None]
    tl.debug_barrier()  # a normalizer is read by several threads, and written by one
    tl.store(cells, (result / total[:, None]).to(output.dtype.element_ty), exist)
    tl.store(normalizers, peak + tl.log2(total), queries < part_count)
