"""A decoding step's attention and sampling, on Triton and in PyTorch, against plain formulas in float64."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from fastragen.engines.native.sampling import draw_tokens
from fastragen_kernels.decoding import plan, sampling, torch_attention
from fastragen_kernels.decoding.attention import decode_attention, store_keys
from fastragen_kernels.decoding.plan import Tiling, plan_reads
from fastragen_kernels.decoding.runs import Batch, spread
from tests.support.decoding import batch_of, groups_behind, keys_requested, reads_in
from tests.support.helpers import assert_near
from tests.support.tiers import slow_case


def random_tree(rng, count, lengths):
    """Paths of slots from 1 on, each of which leaves an earlier one at a random depth. They come depth first."""
    paths, slots = [], iter(rng.sample(range(1, 10**5), count * max(lengths)))
    for _ in range(count):
        start = rng.choice([[], *paths, *paths])
        paths.append(start[: rng.randint(0, len(start))] + [next(slots) for _ in range(rng.choice(lengths))])
    queries = [rng.choice([1, 1, 2, 5]) for _ in paths]
    own = iter(range(10**5, 10**6))
    paths = [path + [next(own) for _ in range(count)] for path, count in zip(sorted(paths), queries, strict=True)]
    numbers = np.unique(np.concatenate(paths))
    return [1 + numbers.searchsorted(path) for path in paths], queries


def check(route, paths, queries, heads, key_heads, size, window=None, softcap=None, has_sinks=False, **options):
    torch.manual_seed(0)
    dtype, padding = options.get("dtype", torch.float32), options.get("padding", 0)
    batch, table = batch_of(paths, queries)
    owners, numbers = spread(batch.queries)
    depths = (batch.lengths - batch.queries)[owners] + numbers
    query = torch.randn(len(depths) + padding, heads + 3, size).to(dtype)[:, :heads]  # as a joint matmul gives it
    keys, values = (2 * torch.randn(2, table.max() + 1, key_heads, size)).to(dtype)
    keys[0] = values[0] = torch.nan  # a slot that was never written
    sinks = torch.linspace(-1, 4, heads).to(dtype) if has_sinks else None
    if route == "torch":
        stacks = torch_attention.plan_stacks(batch, table, query, key_heads, window)
        actual = torch_attention.decode_attention(query, keys, values, stacks, 0.3, softcap, sinks)
    else:
        tiling = Tiling(len(query), *options.get("planned", (heads // key_heads, key_heads)))
        tables = map(torch.from_numpy, (table, np.pad(depths, (0, padding)), plan_reads(batch, tiling)))
        actual = decode_attention(query, keys, values, *tables, *tiling[1:], 0.3, window, softcap, sinks)
    assert not actual[len(depths) :].any()
    for row, (owner, depth) in enumerate(zip(owners, depths, strict=True)):
        seen = paths[owner][: depth + 1][-(window or 10**6) :]
        k, v = (pool[seen].double().repeat_interleave(heads // key_heads, 1) for pool in (keys, values))
        scores = torch.einsum("hd,khd->hk", query[row].double(), k) * 0.3
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        weights = (scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)).softmax(1)[:, : len(seen)]
        limit = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 1e-2}[dtype]
        assert_near(actual[row], torch.einsum("hk,khd->hd", weights, v), limit)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((7, 1, 24), {"padding": 2}),
        ((2, 2, 80), {"window": 70, "softcap": 2.0, "has_sinks": True}),
        slow_case((20, 1, 8), {"window": 1, "dtype": torch.bfloat16}),
        slow_case((8, 1, 256), {"planned": (1, 4), "has_sinks": True}),  # a layer that the plan was not made for
    ],
)
def test_the_kernel_on_a_tree_with_drafts(sizes, options, monkeypatch):
    monkeypatch.setattr(plan, "_SHORTEST_SPLIT", 50)
    check("triton", *random_tree(random.Random(3), 5, (1, 40, 130)), *sizes, **options)


@pytest.mark.slow
def test_the_kernel_merges_many_parts_of_which_a_window_leaves_most_empty(monkeypatch):
    monkeypatch.setattr(plan, "_SHORTEST_SPLIT", 4)
    for window in (None, 5):
        check("triton", *groups_behind(1, 2, 100, 9), 2, 1, 16, window)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    window=st.sampled_from([None, None, 1, 30]),
    softcap=st.sampled_from([None, 2.0]),
    has_sinks=st.booleans(),
    call_cost=st.sampled_from([0, 300, 10**5]),
    stack_size=st.sampled_from([200, 10**6]),
)
def test_pytorchs_route_on_any_tree(seed, window, softcap, has_sinks, call_cost, stack_size):
    tree = random_tree(random.Random(seed), 1 + seed % 9, (1, 5, 20, 50))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(torch_attention._CALL_COST, "cpu", call_cost)
        patch.setitem(torch_attention._STACK_SIZE, "cpu", stack_size)
        check("torch", *tree, 4, 2, 4, window, softcap, has_sinks, dtype=torch.float64)


def test_pytorchs_route_reads_a_long_prompt_once_and_in_place():
    paths, queries = groups_behind(1, 16, 2000, 30)
    batch, table = batch_of(paths, queries)
    prompt, tails = torch_attention.plan_stacks(batch, table, torch.empty(16, 9, 64), 3, None).stacks
    assert (prompt.keys, len(tails.keys)) == (slice(1, 2001), 3 * 16 * 30)
    check("torch", paths, queries, 9, 3, 64, dtype=torch.bfloat16)


@settings(max_examples=20)
@given(seed=st.integers(0, 999), heads=st.sampled_from([(1, 32), (4, 8), (7, 2), (32, 1)]), is_a_comb=st.booleans())
def test_a_plan_fits_its_buffers_and_gives_each_query_each_key_once(seed, heads, is_a_comb):
    rng = random.Random(seed)
    paths, queries = random_tree(rng, rng.randint(1, 40), (1, 40, 900))
    if is_a_comb:  # it forks as often as a tree can
        paths = [np.r_[1 : 40 * own, 10**4 + own] for own in range(1, 60)]
        queries = [rng.choice([0, 1, 1]) for _ in paths[1:]] + [1]
    batch, _ = batch_of(paths, queries)
    tiling = Tiling(sum(queries), *heads)
    planned = plan_reads(batch, tiling)
    bounds = planned[plan.HEADER : planned[0]]
    assert len(planned) <= tiling.longest_plan and bounds[-1] <= tiling.most_parts
    owners, _ = spread(batch.queries)
    parts, seen = [], [[] for _ in owners]
    for read in reads_in(planned):
        owner = batch.starts.searchsorted(read["path"])
        for query in range(read["first query"], read["first query"] + read["queries"]):
            parts.append(bounds[query] + read["part"])
            assert parts[-1] < bounds[query + 1]
            seen[query] += [] if read["split"] else [paths[owner][read["low"] : read["high"]]]
    assert sorted(parts) == list(range(bounds[-1]))
    for owner, runs in zip(owners, seen, strict=True):
        assert sorted(np.concatenate(runs)) == sorted(paths[owner])


@pytest.mark.parametrize("heads", [(8, 2), (4, 8)])
def test_a_shared_prompt_is_requested_once_and_a_few_sequences_fill_a_gpu(heads):
    batch, _ = batch_of(*groups_behind(8, 16, 16000, 100))
    assert keys_requested(batch, Tiling(128, *heads)) == 8 * 16000 + 128 * 100
    for groups in (1, 4):
        batch, _ = batch_of(*groups_behind(groups, 4 // groups, 19900, 100))
        assert len(reads_in(plan_reads(batch, Tiling(16, *heads)))) * heads[1] >= 132


@pytest.mark.parametrize("groups", [3, 8, 9, 17, 20, 34])
def test_long_prompts_keep_most_of_an_h100_busy(groups):
    """An SM holds one wide program at a time, and takes the next when that ends."""
    starts = np.arange(groups * 16) * 16100
    overlaps = np.where(np.arange(len(starts)) % 16, 16000, 0)
    batch = Batch(starts, np.full_like(starts, 16100), overlaps, np.ones_like(starts))
    reads = [read for read in reads_in(plan_reads(batch, Tiling(len(starts), 4, 8))) if read["queries"] > 1]
    jobs = np.repeat([(read["high"] - read["low"]) / read["splits"] for read in reads], 8)
    loads = np.zeros(132)
    for program in range(plan.WIDE_PROGRAMS):
        loads[loads.argmin()] += jobs[program :: plan.WIDE_PROGRAMS].sum()
    assert loads.sum() == pytest.approx(groups * 16000 * 8)
    assert loads.mean() > 0.7 * loads.max()


def test_keys_are_stored_except_those_of_padding():
    key, value = torch.randn(3, 7, 5)[:, 1:5].chunk(2, 1)
    pools = torch.zeros(2, 4, 2, 5)
    store_keys(key, value, torch.tensor([2, -1, 0]), *pools.unbind())
    assert torch.equal(pools[:, [2, 0]], torch.stack([key, value])[:, [0, 2]]) and not pools[:, [1, 3]].any()


def draws_of(uniforms, temperature=1.0, top_p=1.0, top_k=0):
    return np.array([[0, uniform, temperature, top_p, top_k] for uniform in uniforms], np.float64).T


@pytest.mark.parametrize(("has_kernel", "count"), [(False, 2000), (True, 3), slow_case(True, 12)])
@pytest.mark.parametrize("settings", [(1.0, 1.0, 0), (0.6, 0.8, 0), (2.0, 0.9, 40)])
def test_a_draw_inverts_the_cdf_of_transformers_distribution(settings, has_kernel, count, monkeypatch):
    monkeypatch.setattr(sampling, "_LARGEST_BLOCK", 256)
    torch.manual_seed(count)
    logits = 2 * torch.randn(1, 700)
    logits[0, :3] = logits[0, 256:512] = logits[0, 690:] = -torch.inf
    temperature, top_p, top_k = settings
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 700)(None, logits.double() / temperature))[0]
    cdf = warped.softmax(0).cumsum(0)
    uniforms = torch.linspace(0, 1 - 2**-53, count, dtype=torch.float64)
    tokens, logprobs = draw_tokens(logits, draws_of(uniforms.tolist(), *settings), has_kernel).T
    assert torch.equal(tokens.long(), torch.searchsorted(cdf, uniforms * cdf[-1], right=True))
    torch.testing.assert_close(logprobs.float(), warped.log_softmax(0)[tokens.long()].float())


@pytest.mark.parametrize("has_kernel", [False, True])
def test_each_draw_has_its_own_row_and_settings(has_kernel):
    logits = torch.tensor([[0.0, 3.0, 3.0, 1.0], [2.0, 0.0, 0.0, 0.0]])
    draws = np.array([[1, 0.99, 1, 1, 0], [0, 0.99, 0, 1, 0], [1, 0.99, 1, 1, 1], [0, 0.99, 1, 1, 99]]).T
    tokens, logprobs = draw_tokens(logits, draws, has_kernel).T
    plain = logits.double().log_softmax(1).numpy()
    assert tokens.tolist() == [3, 1, 0, 3]
    assert logprobs.tolist() == pytest.approx([plain[1, 3], 0, 0, plain[0, 3]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_broken_logits_give_the_kernel_a_valid_token_and_nan(broken):
    logits = torch.tensor([[0.0, 1.0, broken, 2.0, 0.5]])
    draws = np.hstack([draws_of([0.9]), draws_of([0.9], 0.0), draws_of([0.9], 0.5, 0.9, 3)])
    tokens, logprobs = draw_tokens(logits, draws, has_kernel=True).T
    assert logprobs.isnan().all() and ((tokens >= 0) & (tokens < 5)).all()
