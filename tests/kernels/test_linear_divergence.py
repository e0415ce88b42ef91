"""`linear_divergence`, and `linear_loss` with teachers, against full logits in float64."""

import math
from functools import partial

import pytest
import torch

from fastragen_kernels import Teacher, linear_divergence, linear_loss
from fastragen_kernels.head import divergence
from tests.support.helpers import assert_near
from tests.support.memory import workspace
from tests.support.reference import full_divergence, full_logits
from tests.support.tiers import slow_case

KINDS = pytest.mark.parametrize("kind", ["reverse", "forward", "jsd"])
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


def make_head(seed, shape=(5,), width=24, vocab=2100, spread=3.0, dtype=torch.float32):
    """Neither tensor is contiguous, and no size is a multiple of a tile."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    hidden, weight = draw(*shape, 2 * width).to(dtype)[..., ::2], (draw(width, vocab) * spread / width**0.5).to(dtype).T
    return hidden.requires_grad_(), weight.requires_grad_()


def check(student, teacher, weights, limit, backend, gradient_limit=None, **options):
    inputs = [*student, *(options[name] for name in {"bias"} & options.keys())]
    expected = full_divergence(*student, teacher, **options)
    theirs = {f"teacher_{name}": getattr(teacher, name) for name in ("bias", "temperature", "softcap")}
    loss, found = linear_divergence(*student, *teacher[:2], weights, teacher.kind, backend=backend, **options, **theirs)
    assert not found.requires_grad
    assert_near(found, expected, limit)
    assert abs(loss - (weights * expected).sum()) <= limit * (weights * expected).abs().sum()
    exact = torch.autograd.grad(0.5 * (weights * expected).sum(), inputs)
    for actual, wanted in zip(torch.autograd.grad(0.5 * loss, inputs), exact, strict=True):
        assert_near(actual, wanted, gradient_limit or limit)
    return expected


@KINDS
@BACKENDS
def test_every_option_in_several_blocks(kind, backend, monkeypatch):
    monkeypatch.setitem(divergence.HELD_LOGITS, "cpu", 4 * 2 * 4 * 2100)
    torch.manual_seed(0)
    teacher = Teacher(*make_head(1, (2, 3), 40), kind, torch.randn(2100), 1.3, 6.0)
    options = {"bias": torch.randn(2100, requires_grad=True), "temperature": 0.7, "softcap": 5.0}
    check(make_head(0, (2, 3)), teacher, torch.tensor([[1.0, 0], [-2, 0.5], [3, 1]]).T, 1e-5, backend, **options)
    assert teacher.hidden.grad is None


@KINDS
@BACKENDS
@pytest.mark.parametrize(("ours", "theirs"), [(40, 40), (1, 300), (300, 1)])
def test_models_that_disagree_sharply(kind, backend, ours, theirs):
    """The products are exact in fp32, so that any error is the kernel's."""

    def exact_head(seed, spread):
        hidden, weight = make_head(seed, spread=spread)
        return [((own * 8).round() / 8).detach().requires_grad_() for own in (hidden, weight)]

    student, teacher = exact_head(0, ours), Teacher(*exact_head(1, theirs), kind)
    expected = full_divergence(*student, teacher)
    loss, found = linear_divergence(*student, *teacher[:2], torch.ones(5), kind, backend=backend)
    assert expected.min() > (0.68 if kind == "jsd" else 5)
    assert_near(found, expected, 1e-5)
    for actual, exact in zip(*(torch.autograd.grad(own, student) for own in (loss, expected.sum())), strict=True):
        # A student that is sure has next to no gradient. Its error is then measured by the divergence's size.
        assert (actual - exact).abs().max() <= 1e-5 * max(exact.abs().max(), 0.1 * expected.max() * ours)


@KINDS
@BACKENDS
def test_very_negative_logits_and_banned_tokens(kind, backend):
    bias = torch.full((2100,), -300.0)
    bias[2048:] = bias[7] = -math.inf
    student, teacher = make_head(0), Teacher(*make_head(1), kind, bias)
    check(student, teacher, torch.ones(5), 1e-4, backend, bias=bias.clone().requires_grad_())


@BACKENDS
def test_an_infinite_divergence_is_infinite_and_harmless_without_weight(backend):
    student, teacher = make_head(0), make_head(1)
    options = {"teacher_bias": torch.zeros(2100).index_fill(0, torch.tensor(3), -math.inf), "backend": backend}
    loss, found = linear_divergence(*student, *teacher, torch.zeros(5), **options)
    assert (loss, found.tolist()) == (0, [math.inf] * 5)
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, student))
    assert linear_divergence(*student, *teacher, torch.ones(5), "forward", **options)[0].isfinite()


@KINDS
@BACKENDS
def test_a_teachers_nan_shows(kind, backend):
    student, (hidden, weight) = make_head(0), make_head(1)
    hidden = hidden.index_fill(0, torch.tensor(2), math.nan)
    loss, found = linear_divergence(*student, hidden, weight, torch.ones(5), kind, backend=backend)
    assert found.isnan().tolist() == [False, False, True, False, False]
    assert torch.autograd.grad(loss, student)[1].isnan().any()


@BACKENDS
@pytest.mark.parametrize("kind", ["reverse", "forward"])
def test_a_model_has_no_divergence_from_itself(kind, backend):
    student = make_head(0)
    loss, found = linear_divergence(
        *student, *student, torch.ones(5, dtype=torch.bool), kind, temperature=0.7, backend=backend
    )
    assert not any(own.any() for own in (found, *torch.autograd.grad(loss, student)))


@BACKENDS
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize(("spread", "size"), [(3, 1e-3), slow_case(3000, 1e-2)])
def test_half_precision(backend, dtype, limit, spread, size):
    teacher = Teacher(*make_head(1, spread=spread, dtype=dtype))
    check(make_head(0, vocab=2100, dtype=dtype), teacher, torch.full((5,), size), 1e-5, backend, limit)


def test_autocast_and_a_teacher_of_another_dtype():
    student, teacher = make_head(0), make_head(1, dtype=torch.bfloat16)
    check(student, Teacher(*teacher), torch.ones(5), 1e-5, "torch")
    with torch.autocast("cpu", torch.bfloat16):
        found = linear_divergence(*student, *teacher, torch.ones(5))[1]
    assert_near(found, full_divergence(*(own.bfloat16() for own in student), Teacher(*teacher)), 1e-5)


@BACKENDS
@pytest.mark.parametrize("kinds", [("reverse",), ("jsd", "reverse"), ("forward", "jsd")])
def test_teachers_beside_a_loss_of_the_labels(backend, kinds):
    """The first teacher has fewer tokens, and one label is not among them."""
    student, labels = make_head(0), torch.tensor([3, 2099, -100, 1500, 0])
    teachers = [
        Teacher(*make_head(1 + n, width=16, vocab=2050 + 50 * n), kind, None, 0.9) for n, kind in enumerate(kinds)
    ]
    advantages, options = torch.tensor([1.0, -1, 5, 2, 0]), {"temperature": 0.8, "softcap": 9.0}

    def loss_fn(logprobs, entropy, *others):
        return -others[-1] * logprobs - 0.1 * entropy + sum(own * (n + own) for n, own in enumerate(others[:-1:2]))

    expected = list(full_logits(*student, labels, dtype=torch.float64, **options))
    for teacher in teachers:
        theirs = full_logits(*teacher[:2], labels.clamp(max=len(teacher.weight) - 1), temperature=0.9)[0]
        expected += [full_divergence(*student, teacher, **options) * (labels >= 0), theirs.detach()]
    loss, *found = linear_loss(*student, labels, loss_fn, [advantages], backend=backend, teachers=teachers, **options)
    assert found[3][1] == -math.inf
    found[3][1] = expected[3][1]
    assert_near(torch.stack(found), torch.stack(expected), 1e-5)
    exact = torch.autograd.grad(loss_fn(*expected, advantages).sum(), student)
    for actual, wanted in zip(torch.autograd.grad(loss, student), exact, strict=True):
        assert_near(actual, wanted, 1e-5)


@BACKENDS
def test_no_tokens_and_no_gradients(backend):
    student = make_head(0, (0,))
    loss, found = linear_divergence(*student, *make_head(1, (0,)), torch.ones(0), backend=backend)
    assert (loss, found.shape, torch.autograd.grad(loss, student)[1].any()) == (0, (0,), False)
    with torch.no_grad():
        found = linear_divergence(*make_head(0), *make_head(1), torch.ones(5), backend=backend)[1]
    assert_near(found, full_divergence(*make_head(0), Teacher(*make_head(1))), 1e-5)


def test_inside_compiled_code():
    student, teacher = make_head(0), make_head(1)
    compiled = torch.compile(
        lambda *heads: linear_divergence(*heads, torch.ones(5), "jsd", temperature=2), backend="eager"
    )
    expected = full_divergence(*student, Teacher(*teacher, "jsd", None, 2), temperature=2)
    assert_near(compiled(*student, *teacher)[1], expected, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_memory_does_not_grow_with_the_tokens(dtype, monkeypatch):
    monkeypatch.setitem(divergence.HELD_LOGITS, "cpu", 8 << 20)
    heads = [own.detach().contiguous() for seed in (0, 1) for own in make_head(seed, (600,), 8, 20000, dtype=dtype)]
    student = [own.requires_grad_() for own in heads[:2]]
    held = workspace(lambda: torch.autograd.grad(linear_divergence(*heads, torch.ones(600))[0], student))[1]
    assert held < 16 << 20  # one model's logits would take 46 MiB


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kind": "kl"}, ValueError, "kind must be 'reverse', 'forward' or 'jsd'"),
        ({"teacher_weight": torch.ones(2000, 24)}, ValueError, "the vocabularies differ"),
        ({"teacher_hidden": torch.ones(4, 24)}, ValueError, r"of the teacher, hidden has shape \(4, 24\)"),
        ({"teacher_temperature": 0}, ValueError, "of the teacher, temperature must be positive"),
        ({"token_weights": torch.ones(4)}, ValueError, r"token_weights has shape \(4,\)"),
        ({"token_weights": torch.ones(5, requires_grad=True)}, ValueError, "would get none"),
        ({"token_weights": 1.0}, TypeError, "token_weights must be a tensor"),
    ],
)
def test_bad_arguments(change, error, message):
    names = "hidden", "weight", "teacher_hidden", "teacher_weight", "token_weights"
    with pytest.raises(error, match=message):
        linear_divergence(**dict(zip(names, (*make_head(0), *make_head(1), torch.ones(5)), strict=True)) | change)
