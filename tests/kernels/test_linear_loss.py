"""What is particular to the three-pass path. Its values and gradients are compared in test_linear_logprobs.py."""

import gc

import pytest
import torch
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from fastragen_kernels import linear_logprobs, linear_loss
from fastragen_kernels.head import torch_backend
from fastragen_kernels.head.triton_backend import linear as triton_head
from tests.support.heads import both_backends, both_backends_triton_slow, make_inputs
from tests.support.helpers import assert_near
from tests.support.memory import workspace
from tests.support.reference import full_logits


def clipped(logprobs, entropy, old, advantages):
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages) - 0.1 * entropy.square()


@both_backends
@pytest.mark.parametrize("recompute", [False, True])
def test_a_nonlinear_loss_scaled_and_differentiated_twice(backend, recompute):
    hidden, weight, labels = make_inputs((5, 9))
    labels[1] = -100
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    logprobs, entropy = full_logits(*leaves, labels, dtype=torch.float64)
    inputs = (logprobs.detach().float() + 0.3 * torch.randn(5, 9)).where(labels >= 0, torch.nan), torch.randn(5, 9)
    expected = clipped(*(x[labels >= 0] for x in (logprobs, entropy, *inputs))).sum()

    def run(*leaves):
        return linear_loss(*leaves, labels, clipped, inputs, backend=backend)[0]

    loss = checkpoint(run, *leaves, use_reentrant=False) if recompute else run(*leaves)
    assert_near(loss, expected, 1e-6)
    for scale in (1, 1, 1, -2.25):
        (loss * scale).backward(retain_graph=True)
    for leaf, wanted in zip(leaves, torch.autograd.grad(0.75 * expected, leaves), strict=True):
        assert_near(leaf.grad, wanted, 2e-5)


def passes(function, frozen=False, ignored=0):
    """The work of all matmuls, in units of one pass over every row."""
    hidden, weight, labels = make_inputs((64,), 16, 3000)
    labels[:ignored] = -100
    with profile(with_flops=True, record_shapes=True) as profiler:
        loss = function(hidden.requires_grad_(), weight.requires_grad_(not frozen), labels)
        if loss.requires_grad:
            loss.backward()
    events = [event for event in profiler.events() if event.name in ("aten::mm", "aten::addmm_")]
    shapes = [event.input_shapes[:2] if event.name == "aten::mm" else event.input_shapes[1:3] for event in events]
    return sum(m * k * n for (m, k), (_, n) in shapes) / (64 * 16 * 3000)


def test_the_number_of_passes():
    def fused(*arguments):
        return linear_loss(*arguments, torch.add)[0]

    def separate(*arguments):
        return sum(linear_logprobs(*arguments)).sum()

    assert [passes(fused), passes(fused, frozen=True), passes(fused, ignored=32), passes(torch.no_grad()(fused))] == [
        3,
        2,
        1.5,
        1,
    ]
    assert [passes(separate), passes(separate, frozen=True), passes(separate, ignored=32)] == [4, 3, 2]


@both_backends_triton_slow
def test_workspace_does_not_grow_with_the_tokens(backend, monkeypatch):
    for module in (torch_backend, triton_head):
        monkeypatch.setattr(module, "rows_to_keep", lambda *_: 64)
    summarize = triton_head.summarize_and_keep  # the interpreter leaves its arguments in reference cycles
    monkeypatch.setattr(triton_head, "summarize_and_keep", lambda *a: (gc.collect(), summarize(*a))[1])

    def held(tokens):
        hidden, weight, labels = make_inputs((tokens,), 8, 600)
        return workspace(lambda: linear_loss(hidden, weight.requires_grad_(), labels, torch.add, backend=backend))[1]

    assert 64 * 600 * 4 <= held(256) < 1.1 * held(64)


def test_the_kept_rows_are_bounded_in_bytes():
    for vocab in (32000, 151936, 262144):
        assert torch_backend.rows_to_keep(torch.empty(1), vocab) * vocab * 4 <= 224 << 20
        assert triton_head.rows_to_keep(torch.empty(1).bfloat16(), vocab) * vocab * 2 <= 1280 << 20


def test_under_autocast_and_inside_a_compiled_function():
    hidden, weight, labels = make_inputs()
    expected = full_logits(hidden.bfloat16(), weight.bfloat16(), labels, dtype=torch.float64)[0].sum()
    run = torch.compile(lambda x: linear_loss(x, weight, labels, lambda logprobs, _: logprobs)[0], backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        loss = run(hidden.requires_grad_())
    loss.backward()
    assert_near(loss, expected, 1e-6)
    assert hidden.grad.dtype == torch.float32


LEARNED = torch.ones(37, requires_grad=True)


@pytest.mark.parametrize(
    ("loss_fn", "inputs", "error", "message"),
    [
        (lambda logprobs, _: logprobs.mean(), (), ValueError, "one loss for each of the 37 tokens"),
        (lambda logprobs, entropy: logprobs + LEARNED[0] * entropy, (), ValueError, "requires grad"),
        (lambda logprobs, _, x: logprobs * x, (LEARNED,), ValueError, "requires grad"),
        (torch.add, (torch.ones(36),), ValueError, r"inputs\[0\] has shape"),
        (torch.add, torch.ones(37), TypeError, "tuple of tensors"),
    ],
)
def test_a_loss_that_would_get_wrong_gradients_is_refused(loss_fn, inputs, error, message):
    hidden, weight, labels = make_inputs()
    with pytest.raises(error, match=message):
        linear_loss(hidden.requires_grad_(), weight, labels, loss_fn, inputs)
