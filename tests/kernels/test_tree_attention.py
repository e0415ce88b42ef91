"""`tree_attention` against each token's own softmax in float64, in any order of tokens."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastragen_kernels import TreePlan, merge_prefixes, tree_attention
from fastragen_kernels.tree import Options, plan
from tests.support.forests import random_parents, sequences
from tests.support.helpers import assert_near
from tests.support.reference import paths_of, plain_attention
from tests.support.tiers import slow_case


def inputs_for(count, dtype, heads=(4, 2), size=8, has_sinks=False):
    """They are not contiguous, as in a transformers layer."""
    torch.manual_seed(0)
    tensors = [torch.randn(n, count, size).to(dtype).transpose(0, 1) for n in (heads[0], heads[1], heads[1])]
    return [tensor.requires_grad_() for tensor in (*tensors, *[torch.randn(heads[0])] * has_sinks)]


def check(parents, inputs, limit, attend=tree_attention, window=None, softcap=None, **options):
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    scale = options.get("scale", inputs[0].shape[2] ** -0.5)
    expected = plain_attention(*exact[:3], paths_of(parents), Options(scale, window, softcap, *exact[3:]))
    sinks = inputs[3] if len(inputs) > 3 else None
    output = attend(*inputs[:3], torch.tensor(parents), window=window, softcap=softcap, sinks=sinks, **options)
    assert_near(output, expected, limit)
    upstream = torch.randn(output.shape[::-1]).permute(2, 1, 0)
    gradients = torch.autograd.grad(output, inputs, upstream.to(output.dtype))
    expected_gradients = torch.autograd.grad(expected, exact, upstream.to(output.dtype).double())
    assert_near(*(torch.cat(own[:3], 1) for own in (gradients, expected_gradients)), limit)
    if sinks is not None:
        assert_near(gradients[3], expected_gradients[3], max(limit, 1e-6))
    return output


@settings(max_examples=50)
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([1, 2, 9, 70, 200]),
    window=st.sampled_from([None, None, 1, 5, 2**40]),
    softcap=st.sampled_from([None, 0.7]),
    has_sinks=st.booleans(),
)
def test_any_order_of_tokens(seed, count, window, softcap, has_sinks):
    inputs = inputs_for(count, torch.float64, has_sinks=has_sinks)
    check(random_parents(count, random.Random(seed)), inputs, 1e-12, window=window, softcap=softcap, scale=0.6)


@pytest.mark.parametrize(
    ("dtype", "limit", "options"),
    [
        (torch.float32, 1e-5, {"window": 4, "softcap": 0.7}),
        slow_case(torch.bfloat16, 1e-2, {}),
        slow_case(torch.float16, 2e-3, {"window": 2**40}),
    ],
)
def test_in_triton(dtype, limit, options):
    inputs = inputs_for(70, dtype, (2, 1), 16, has_sinks=True)
    check(random_parents(70, random.Random(0)), inputs, limit, backend="triton", **options)


def test_a_single_path_is_causal_attention():
    inputs = inputs_for(300, torch.float32)
    by_head = (tensor.transpose(0, 1) for tensor in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    assert_near(tree_attention(*inputs, range(-1, 299)), expected.transpose(0, 1), 1e-5)


@given(token_sequences=sequences())
def test_merged_sequences_hold_each_prefix_once(token_sequences):
    merged = merge_prefixes([*token_sequences, []])
    assert len(merged.tokens) == len({tuple(own[: end + 1]) for own in token_sequences for end in range(len(own))})
    for tokens, rows in zip([*token_sequences, []], merged.rows, strict=True):
        assert merged.tokens[rows].tolist() == tokens
        assert merged.positions[rows].tolist() == list(range(len(tokens)))
        assert merged.parents[rows].tolist() == [-1, *rows.tolist()][:-1]


def test_a_plan_is_made_once_and_lasts_as_long_as_its_graph(monkeypatch):
    arrange, calls = plan._arrange, []
    monkeypatch.setattr(plan, "_arrange", lambda *arguments: calls.append(1) or arrange(*arguments))
    before, (query, key, value) = len(plan._arrangements), inputs_for(4, torch.float32)
    parents = torch.tensor([-1, 0, 0, 1])
    tree = TreePlan(parents)
    parents[3] = 2  # which the plan must not see
    output = tree_attention(tree_attention(query, key, value, tree), key, value, tree)
    del tree
    output.sum().backward()
    assert (len(calls), len(plan._arrangements)) == (1, before)
    once = tree_attention(query, key, value, [-1, 0, 0, 1])
    assert torch.equal(output, tree_attention(once, key, value, [-1, 0, 0, 1]))


@pytest.mark.parametrize("backend", ["aot_eager", slow_case("inductor")])
@pytest.mark.parametrize("prepare", [TreePlan, torch.clone])
def test_it_compiles_once_for_any_forest(backend, prepare):
    torch.compiler.reset()
    compiled = torch.compile(lambda *a, **k: tree_attention(*a, **k) * 1, backend=backend, fullgraph=True, dynamic=True)

    def attend(query, key, value, parents, **options):
        return compiled(query, key, value, prepare(parents), **options)

    for count, stance in ((20, "default"), (33, "fail_on_recompile")):
        inputs = inputs_for(count, torch.float32, has_sinks=True)
        with torch.compiler.set_stance(stance):
            check(random_parents(count, random.Random(count)), inputs, 1e-5, attend, window=5, softcap=2.0)
    if prepare is torch.clone:
        with pytest.raises(ValueError, match=r"parents\[0\] is 0"):
            compiled(*inputs[:3], torch.arange(33), window=5, softcap=2.0, sinks=inputs[3])


def test_autocast():
    query, key, value = inputs_for(40, torch.float32)
    attend = torch.autocast("cpu", torch.bfloat16)(tree_attention)
    inputs = [query, key, value.detach().bfloat16().requires_grad_()]
    assert check(random_parents(40, random.Random(0)), inputs, 2e-2, attend).dtype == torch.bfloat16


def test_no_tokens():
    inputs = inputs_for(0, torch.float32, has_sinks=True)
    tree_attention(*inputs[:3], [], sinks=inputs[3]).sum().backward()
    assert inputs[0].grad.shape == (0, 4, 8)
    assert not inputs[3].grad.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"parents": [-1, 1, 0]}, ValueError, r"parents\[1\] is 1, but must be the index of an earlier token"),
        ({"parents": [2, -1, 0]}, ValueError, r"parents\[0\] is 2"),
        ({"parents": [-1, 0, -2]}, ValueError, r"parents\[2\] is -2"),
        ({"parents": [-1, 0]}, ValueError, "but there are 3 tokens"),
        ({"parents": [[-1, 0, 1]]}, ValueError, "parents must have one dimension"),
        ({"parents": [-1.0, 0, 1]}, TypeError, "parents must hold integers"),
        ({"parents": [None, 0, 1]}, TypeError, "parents must be a tensor or a list of integers"),
        ({"query": torch.ones(1, 3, 4, 8)}, ValueError, r"query must be \[tokens, heads, size\]"),
        ({"query": torch.ones(3, 3, 8)}, ValueError, "cannot share 2 key heads"),
        ({"query": torch.ones(3, 4, 8).half()}, TypeError, "cast them to one dtype"),
        ({"sinks": torch.ones(2)}, ValueError, "there are 4 heads"),
        ({"window": 0}, ValueError, "window must be a positive integer"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"backend": "flash"}, ValueError, "backend must be"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("query", "key", "value"), inputs_for(3, torch.float32), strict=True))
    with pytest.raises(error, match=message):
        tree_attention(**arguments | {"parents": [-1, 0, 0]} | change)
