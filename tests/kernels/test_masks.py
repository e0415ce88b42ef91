"""The head under sets of tokens, against a plain masked softmax in float64."""

import numpy as np
import pytest
import torch

from fastragen_kernels import Teacher, linear_logprobs, linear_loss
from fastragen_kernels.head import divergence, torch_backend
from fastragen_kernels.head.triton_backend import linear as triton_head
from fastragen_kernels.masks import masks_of
from tests.support.heads import GRADIENT_ERROR, both_backends, both_backends_triton_slow, make_inputs
from tests.support.helpers import assert_near
from tests.support.tiers import slow_case

FORCED = slice(0, 3)


def some_tokens(labels, vocab):
    """Rows with the label alone, with its neighbours, with all, and with a random half."""
    is_allowed = torch.rand(len(labels), vocab) < 0.5
    is_allowed[FORCED] = False
    is_allowed[3:9] = (torch.arange(vocab) - labels[3:9, None]).abs() < 3
    is_allowed[9] = True
    return is_allowed.scatter_(1, labels[:, None], True)


def packed(is_allowed):
    bits = np.packbits(np.pad(is_allowed.numpy(), ((0, 0), (0, -is_allowed.shape[1] % 32))), 1, bitorder="little")
    return torch.from_numpy(bits.view(np.int32))


def masked_logprobs(hidden, weight, is_allowed, softcap=None):
    """With 0 for the tokens that are not allowed, and the probabilities."""
    logits = hidden.double() @ weight.double().T
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    logprobs = (logits / 0.7).masked_fill(~is_allowed, -torch.inf).log_softmax(1)
    return logprobs.where(is_allowed, 0), logprobs.exp()


@both_backends
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(("dtype", "softcap"), [(torch.float32, 4.0), slow_case(torch.bfloat16, None)])
def test_values_and_gradients(backend, is_fused, dtype, softcap, monkeypatch):
    monkeypatch.setattr(torch_backend, "_CPU_TILE", (16, 64))
    monkeypatch.setattr(triton_head, "backward_tile", lambda _: (24, 128))
    monkeypatch.setattr(triton_head, "rows_to_keep", lambda *_: 16)
    hidden, weight, labels = make_inputs((29,), dtype=dtype)
    is_allowed = some_tokens(labels, len(weight))
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    logprobs, probabilities = masked_logprobs(*leaves, is_allowed, softcap)
    expected = logprobs.gather(1, labels[:, None])[:, 0], -(probabilities * logprobs).sum(1)
    labels = labels.index_fill(0, torch.tensor(11), -100)
    expected = [values.where(labels >= 0, 0) for values in expected]
    options = {"temperature": 0.7, "softcap": softcap, "backend": backend, "allowed": packed(is_allowed)}
    if is_fused:
        loss, *actual = linear_loss(*leaves, labels, torch.add, **options)
    else:
        actual = linear_logprobs(*leaves, labels, **options)
        loss = sum(actual).sum()
    for values, wanted in zip(actual, expected, strict=True):
        assert_near(values, wanted, 1e-5)
        assert not values[FORCED].any()
    gradients = torch.autograd.grad(loss, leaves)
    for gradient, wanted in zip(gradients, torch.autograd.grad(sum(expected).sum(), leaves), strict=True):
        assert_near(gradient, wanted, GRADIENT_ERROR[dtype])
    assert not gradients[0][FORCED].any()


@both_backends_triton_slow
@pytest.mark.parametrize("kind", divergence.KINDS)
def test_a_teacher_is_restricted_too(backend, kind, monkeypatch):
    monkeypatch.setitem(divergence.HELD_LOGITS, "cpu", 16 * 2 * 300 * 4)
    hidden, weight, labels = make_inputs((21,))
    teachers = make_inputs((21,), width=24, seed=1)[:2]
    is_allowed = some_tokens(labels, len(weight))
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    (ours, p), (theirs, q) = masked_logprobs(*leaves, is_allowed, 4.0), masked_logprobs(*teachers, is_allowed)
    middle = ((p + q) / 2).where(is_allowed, 1).log()
    halves = (p * (ours - middle) + q * (theirs - middle)) / 2
    expected = {"reverse": p * (ours - theirs), "forward": q * (theirs - ours), "jsd": halves}[kind].sum(1)
    options = {"temperature": 0.7, "softcap": 4.0, "backend": backend, "allowed": packed(is_allowed)}
    teacher = Teacher(*teachers, kind, temperature=0.7)
    loss, *values = linear_loss(*leaves, labels, lambda a, b, c, _: a + b + c, teachers=[teacher], **options)
    assert_near(values[2], expected, 1e-5)
    assert_near(values[3], theirs.gather(1, labels[:, None])[:, 0], 1e-5)
    whole = ours.gather(1, labels[:, None]).sum() - (p * ours).sum() + expected.sum()
    for gradient, wanted in zip(torch.autograd.grad(loss, leaves), torch.autograd.grad(whole, leaves), strict=True):
        assert_near(gradient, wanted, 2e-5)


@pytest.mark.slow
def test_compiled_code_gives_ignored_rows_no_gradient():
    hidden, weight, labels = make_inputs()
    allowed = packed(some_tokens(labels, len(weight)))
    labels[5], allowed[5] = -100, 0

    def loss(weight):
        return sum(linear_logprobs(hidden, weight, labels, allowed=allowed)).sum()

    weight.requires_grad_()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_near(*(torch.autograd.grad(function(weight), weight)[0] for function in (compiled, loss)), 1e-6)


@pytest.mark.parametrize("vocab", [1, 32, 301])
def test_packing(vocab):
    is_allowed = torch.rand(50, vocab) < torch.linspace(0, 1, 50)[:, None]
    assert torch.equal(masks_of(is_allowed), packed(is_allowed))


def test_masks_of_another_shape_or_type_are_refused():
    with pytest.raises(TypeError, match="int32 bit mask"):
        linear_logprobs(*make_inputs(), allowed=torch.ones(37, 300, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"need \(37, 10\)"):
        linear_logprobs(*make_inputs(), allowed=torch.ones(37, 9, dtype=torch.int32))
