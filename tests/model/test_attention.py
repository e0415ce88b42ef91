"""Both routes of attention, forward and backward, against each token's own softmax in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastragen.engines.native.prefill import Segment, chunks_of
from fastragen_kernels.tree import torch_route
from fastragen_kernels.tree.flash import split_off_rectangles
from fastragen_kernels.tree.forest import forest_of
from fastragen_kernels.tree.pieces import backward_rounds, cut
from fastragen_kernels.tree.routes import choose_route
from fastragen_kernels.tree.sources import Options, Source, Visibility
from fastragen_kernels.tree.trunk import PieceLayout, Trunk
from tests.support.families import make_model
from tests.support.flash import CpuFlash
from tests.support.forests import scored_throughout, sequences
from tests.support.helpers import assert_near
from tests.support.memory import workspace
from tests.support.reference import plain_attention
from tests.support.scoring import check_against_plain_scoring
from tests.support.tiers import slow_case

CPU = torch.device("cpu")
LAYER = torch.nn.Identity()


def check(token_sequences, budget, options, backend, dtype, limit, heads=(4, 2), size=8, flash=None):
    """Attend piece by piece, as a sweep does. Each distinct token has a random query, key and value."""
    forest = forest_of(scored_throughout(token_sequences))
    paths = []
    for row, depth in enumerate(forest.depths):
        paths.append([*paths[-1][:depth], row] if paths else [row])
    torch.manual_seed(0)
    query, key, value, upstream = (
        torch.randn(len(forest), n, size).to(dtype) for n in (heads[0], *[heads[1]] * 2, heads[0])
    )
    exact = [x.to(torch.float64, copy=True).requires_grad_() for x in (query, key, value)]
    (expected := plain_attention(*exact, paths, options)).backward(upstream.double())

    inputs = [x.requires_grad_() for x in (query, key, value)]
    trunk, stop, outputs = Trunk(int(forest.depths.max())), len(forest), []
    for fills, piece in backward_rounds(cut(forest, budget), budget):
        rows = slice(stop - len(piece), stop)
        with torch.no_grad():
            for fill in fills:
                own = paths[rows.start][fill.trunk : fill.trunk + len(fill)]
                PieceLayout(fill, trunk, CPU, backend, flash).attend(LAYER, *(x[own] for x in inputs), options)
        layout = PieceLayout(piece, trunk, CPU, backend, flash)
        outputs.insert(0, layout.attend(LAYER, *(x[rows] for x in inputs), options))
        outputs[0].backward(upstream[rows])
        stop = rows.start
    assert_near(torch.cat(outputs), expected, limit)
    gradients = (torch.cat([x.grad for x in tensors], 1) for tensors in (inputs, exact))
    assert_near(*gradients, limit)


@settings(max_examples=60)
@given(
    token_sequences=sequences(lengths=(1, 3, 40, 140)),
    budget=st.sampled_from([17, 150, 10000]),
    window=st.sampled_from([None, None, 1, 7, 100]),
    softcap=st.sampled_from([None, 0.7]),
    call_cost=st.sampled_from([0, 2_000_000, 10**9]),  # from a block for each run to one for all
)
def test_the_torch_route(token_sequences, budget, window, softcap, call_cost):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(torch_route.TILE_SIDE, "cpu", 64)
        patch.setitem(torch_route._CALL_COST, "cpu", call_cost)
        check(token_sequences, budget, Options(0.5, window, softcap), "torch", torch.float64, 1e-12)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    token_sequences=sequences(lengths=(1, 3, 20, 70), most=4),
    budget=st.sampled_from([40, 70, 10000]),
    window=st.sampled_from([None, None, 1, 50]),
    softcap=st.sampled_from([None, 0.7]),
)
def test_the_triton_route(token_sequences, budget, window, softcap):
    check(token_sequences, budget, Options(0.5, window, softcap), "triton", torch.float32, 1e-5, heads=(2, 1))


@pytest.mark.parametrize(
    ("backend", "dtype", "heads", "size", "limit"),
    [
        ("triton", torch.bfloat16, (4, 2), 64, 1e-2),
        slow_case("triton", torch.float16, (3, 1), 80, 2e-3),
        slow_case("triton", torch.bfloat16, (1, 1), 256, 1e-2),
        ("torch", torch.bfloat16, (4, 2), 64, 1e-2),
    ],
)
def test_half_precision_and_other_head_sizes(backend, dtype, heads, size, limit):
    branches = [[1] * 140 + [own] * length for own, length in ((2, 70), (3, 5), (4, 131))]
    check(branches, 150, Options(size**-0.5, None, None), backend, dtype, limit, heads, size)


@settings(max_examples=100)
@given(
    token_sequences=sequences(lengths=(1, 3, 20, 70)),
    uncached=st.lists(st.sampled_from([1, 30, 1000]), min_size=12, max_size=12),
    budget=st.sampled_from([40, 10000]),
    window=st.sampled_from([None, None, 50]),
    shortest_side=st.sampled_from([1, 3, 20]),
)
def test_rectangles_and_the_rest_hold_each_visible_pair_once(token_sequences, uncached, budget, window, shortest_side):
    slots = {}
    segments = [
        Segment(np.array(tokens[-count:]), np.array(path), 0, np.zeros(1, np.int64))
        for tokens, count in zip(token_sequences, uncached, strict=False)
        for path in [[slots.setdefault(tuple(tokens[: end + 1]), len(slots)) for end in range(len(tokens))]]
    ]
    for chunk in chunks_of(segments, budget, CPU):
        everything = slice(0, len(chunk.tokens)), slice(None), window
        expected = chunk.visibility.seen(*everything).astype(int)
        rectangles, rest = split_off_rectangles(chunk.visibility, window, shortest_side)
        counts = np.zeros_like(expected) if rest is None else rest.seen(*everything).astype(int)
        for queries, keys, is_causal in rectangles:
            counts[queries, keys] += np.tri(keys.stop - keys.start, dtype=int) if is_causal else 1
        assert np.array_equal(counts, expected)


@pytest.mark.parametrize(
    ("budget", "options", "least_share"),
    [
        (10000, Options(0.125, None, None), 0.95),
        (90, Options(0.125, None, None, torch.tensor([-1.0, 4.0])), 0.8),
        (90, Options(0.125, 120, None), 0.2),
        (90, Options(0.125, None, 0.7), 0),
    ],
    ids=["one piece", "trunks and sinks", "a window", "a soft cap"],
)
def test_large_rectangles_go_to_flash_attention(budget, options, least_share):
    branches = [[1] * 140 + [own] * length for own, length in ((2, 70), (3, 5), (4, 31))]
    check(branches, budget, options, "triton", torch.float16, 2e-3, (2, 1), 64, flash := CpuFlash(shortest_side=25))
    pairs = (forest_of(scored_throughout(branches)).depths + 1).sum()
    assert flash.pairs >= least_share * pairs if least_share else not flash.pairs


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2", "gemma2"])
def test_a_model_through_the_triton_route(model_type):
    check_against_plain_scoring(make_model(model_type), [50], backend="triton")


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_the_branches_of_a_trunk_make_no_copy_of_it(softcap):
    key, value = torch.randn(2, 20000, 2, 64)
    query, depths = torch.randn(64, 2, 64), np.arange(len(key))
    sixty_four_branches = Visibility(np.zeros_like(depths), np.full(len(key), 64), depths, np.full(64, len(key)), CPU)
    sources = [Source(key, value, sixty_four_branches)]
    _, held = workspace(
        lambda: choose_route("torch", CPU, key.dtype).forward(query, sources, Options(1, None, softcap))
    )
    assert held < key.nbytes / 4


def check_through_a_cache(token_sequences, uncached, options, dtype=torch.float64, limit=1e-12):
    """Attend from the last `uncached` tokens of each sequence. The cache is shuffled, and NaN where it is unused."""
    paths_by_prefix = {(): []}
    for tokens in token_sequences:
        for end in range(1, len(tokens) + 1):
            path = [*paths_by_prefix[tuple(tokens[: end - 1])], len(paths_by_prefix) - 1]
            paths_by_prefix.setdefault(tuple(tokens[:end]), path)
    paths = list(paths_by_prefix.values())[1:]
    torch.manual_seed(0)
    query, key, value = (torch.randn(len(paths), heads, 8).to(dtype) for heads in (4, 2, 2))
    expected = plain_attention(query.double(), key.double(), value.double(), paths, options)

    slots = 1 + torch.randperm(2 * len(paths))[: len(paths)].numpy()
    cache = torch.full((2, 2 * len(paths) + 1, 2, 8), torch.nan, dtype=dtype)
    cache[0, slots], cache[1, slots] = key, value
    segments = [
        Segment(np.array(tokens[-count:]), slots[paths_by_prefix[tuple(tokens)]], 0, np.zeros(1, np.int64))
        for tokens, count in zip(token_sequences, uncached, strict=False)
    ]
    for chunk in chunks_of(segments, 50, CPU):
        rows = [slots.tolist().index(slot) for slot in chunk.slots]
        attended = choose_route("torch", CPU, dtype).forward(query[rows], [Source(*cache, chunk.visibility)], options)
        assert_near(attended.output, expected[rows], limit)


@settings(max_examples=60)
@given(
    token_sequences=sequences(lengths=(1, 3, 9, 40)),
    uncached=st.lists(st.sampled_from([1, 1, 1, 2, 30]), min_size=12, max_size=12),
    window=st.sampled_from([None, None, 1, 7]),
    sinks=st.sampled_from([None, torch.linspace(-1, 2, 4, dtype=torch.float64)]),
)
def test_prompts_in_a_cache(token_sequences, uncached, window, sinks):
    check_through_a_cache(token_sequences, uncached, Options(0.5, window, None, sinks))
