import gc
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from fastragen_kernels import cross_scores, linear_logprobs, linear_loss
from fastragen_kernels.head import torch_backend
from fastragen_kernels.head.triton_backend import linear as triton_head
from fastragen_kernels.head.triton_backend import tiles
from fastragen_kernels.head.triton_backend.linear_kernels import _logits
from tests.support.heads import GRADIENT_ERROR, both_backends, both_backends_triton_slow, make_inputs
from tests.support.helpers import assert_near
from tests.support.memory import workspace
from tests.support.reference import full_logits
from tests.support.tiers import slow_case, tiered

# A gradient is rounded twice to its dtype, once as a logit's and once as an input's.


def three_passes(upstream, *arguments, **options):
    """`linear_loss`, for the loss whose gradients at the log-probs and the entropy are `upstream`."""
    hidden, weight, labels, *bias = arguments
    return linear_loss(hidden, weight, labels, lambda lp, h, a, b: a * lp + b * h, upstream, *bias, **options)


def compare(backend, hidden, weight, labels, bias=None, upstream=None, values=2e-5, gradients=None, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (hidden, weight, bias) if tensor is not None]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    actual = linear_logprobs(*leaves[:2], labels, *leaves[2:], backend=backend, **options)
    expected = full_logits(*exact[:2], labels, *exact[2:], dtype=torch.float64, **options)
    upstream = torch.randn(2, *labels.shape).unbind() if upstream is None else upstream
    for result, wanted in zip(actual, expected, strict=True):
        assert result.dtype == torch.float32
        torch.testing.assert_close(result.double(), wanted, rtol=values, atol=values)
    grads = torch.autograd.grad(actual, leaves, upstream), torch.autograd.grad(expected, exact, upstream)
    loss, *detached = three_passes(upstream, *leaves[:2], labels, *leaves[2:], backend=backend, **options)
    torch.testing.assert_close([x.double() for x in detached], list(expected), rtol=values, atol=values)
    torch.testing.assert_close(loss, (torch.stack(upstream) * torch.stack(detached)).sum(), rtol=1e-5, atol=1e-4)
    for leaf, four_pass, wanted, three_pass in zip(leaves, *grads, torch.autograd.grad(loss, leaves), strict=True):
        for grad in (four_pass, three_pass):
            assert grad.dtype == leaf.dtype
            assert_near(grad, wanted, gradients or GRADIENT_ERROR[hidden.dtype])


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(torch_backend, "_CPU_TILE", (16, 64))
    monkeypatch.setattr(triton_head, "backward_tile", lambda _: (24, 128))
    monkeypatch.setattr(triton_head, "rows_to_keep", lambda *_: 16)


@both_backends
@pytest.mark.parametrize("dtype", list(GRADIENT_ERROR))
@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "softcap": 4.0}], ids=["plain", "capped"])
@pytest.mark.usefixtures("small_tiles")
def test_matches_float64(backend, dtype, options):
    hidden, weight, labels = make_inputs(dtype=dtype)
    labels[::5] = -100
    compare(backend, hidden, weight, labels, torch.randn(300).to(dtype) if options else None, **options)


@both_backends
@given(
    shape=st.lists(st.integers(1, 9), max_size=3),
    width=st.integers(1, 70),
    vocab=st.integers(20, 200),
    ignored=st.sampled_from([0, 0.3, 1]),
    seed=st.integers(0, 99),
)
def test_any_shape_and_mask(backend, shape, width, vocab, ignored, seed):
    hidden, weight, labels = make_inputs(shape, width, vocab, seed=seed)
    compare(backend, hidden, weight, labels.where(torch.rand(shape) >= ignored, 3), ignore_index=3, gradients=1e-4)


@pytest.mark.parametrize("chip", tiered(tiles.TILES, quick=["sm90"], slow=tiles.TILES))
@pytest.mark.parametrize(("dtype", "softcap"), [(torch.bfloat16, None), (torch.bfloat16, 4.0), (torch.float32, None)])
def test_every_shipped_tile(chip, dtype, softcap, monkeypatch):
    monkeypatch.setattr(tiles, "chip_of", lambda _: chip)
    compare("triton", *make_inputs((130,), 72, 300, dtype), softcap=softcap)


@pytest.mark.slow
def test_programs_cover_several_bands_of_rows():
    compare("triton", *make_inputs((64 * 19 + 5,), 8, 130))


@both_backends_triton_slow
@given(
    dtype=st.sampled_from(list(GRADIENT_ERROR)),
    steps=st.tuples(*[st.integers(1, 3)] * 3),
    transposed=st.booleans(),
    offset=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_any_strides_and_dtype(backend, dtype, steps, transposed, offset, seed):
    rows, depth, columns = (slice(offset, None, step) for step in steps)
    hidden, weight, labels = make_inputs((4, 16), 48, 90, dtype, seed)
    if transposed:
        hidden, weight = hidden.mT.contiguous().mT, weight.T.contiguous().T
    weight = weight[columns, depth]
    compare(backend, hidden[:, rows, depth], weight, (labels % len(weight))[:, rows])


@both_backends
def test_large_bf16_logits_lose_nothing_to_being_kept(backend):
    """bf16 would round a logit of 100 by up to 0.25."""
    hidden, weight, labels = make_inputs(dtype=torch.bfloat16)
    compare(backend, hidden, weight, labels, torch.full((300,), 100.0), values=1e-4)


@both_backends
def test_a_banned_label_has_no_probability(backend):
    hidden, weight, labels = make_inputs()
    bias = torch.zeros(300).index_fill(0, labels[:1], -torch.inf)
    assert linear_logprobs(hidden, weight, labels, bias, backend=backend)[0][0] == -torch.inf


@both_backends
def test_a_low_temperature_leaves_a_certain_label_no_gradient(backend):
    hidden, weight, _ = make_inputs()
    labels, options = (hidden @ weight.T).argmax(1), {"temperature": 1e-5, "backend": backend}
    four_passes = linear_logprobs(hidden.requires_grad_(), weight, labels, **options)[0].sum()
    for loss in (four_passes, linear_loss(hidden, weight, labels, lambda logprobs, _: logprobs, **options)[0]):
        assert torch.autograd.grad(loss, hidden)[0].abs().max() < 1e-3


@triton.jit
def last_tile(matrix, out, size):
    logits = _logits(
        matrix, matrix, None, None, 0, None, size - 16, size - 16, size, size, 16, 16, 16, 16, False, "ieee"
    )
    tl.store(out + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :], logits)


def test_pointer_loads_reach_past_two_to_the_31(tmp_path):
    """The file is sparse, so this takes no memory to speak of."""
    matrix = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**31 + 256, dtype=torch.float16).view(-1, 16)
    tail, out = matrix[-16:].copy_(torch.randn(16, 16)).float(), torch.empty(16, 16)
    last_tile[(1,)](matrix, out, len(matrix))
    assert_near(out, tail @ tail.T, 1e-6)


@both_backends_triton_slow
def test_many_tiles_in_each_slice_of_the_vocabulary(backend):
    compare(backend, *make_inputs((130,), 64, 2500))


@both_backends
@pytest.mark.parametrize("offset", [-300.0, 300.0])
def test_padding_and_the_running_maximum_stay_out_of_extreme_logits(backend, offset):
    hidden, weight, labels = make_inputs(width=33, vocab=131)
    # fp32 resolves a logit of 300 to 3e-5.
    compare(backend, hidden, weight, labels, torch.full((131,), offset), values=1e-4, gradients=1e-4)


@both_backends
@pytest.mark.usefixtures("small_tiles")
def test_banned_tokens_leave_entropy_and_gradients_finite(backend):
    hidden, weight, labels = make_inputs()
    bias = torch.zeros(300)
    bias[:140] = -torch.inf  # whole tiles, and part of one
    compare(backend, hidden, weight, 140 + labels % 160, bias)


@both_backends
def test_strided_inputs_and_upstream_gradients(backend):
    hidden, weight, labels = make_inputs((6, 10), 80, 200)
    upstream = torch.tensor(0.7).expand(5, 6), torch.randn(6, 10).T[::2]
    compare(
        backend, hidden.transpose(0, 1)[::2, :, ::2], weight[:, ::2], labels.T[::2], torch.randn(400)[::2], upstream
    )


@both_backends_triton_slow
def test_gradients_are_summed_across_tiles_in_fp32(backend, monkeypatch):
    """300 equal terms: a bf16 sum stalls at 256 of them."""
    monkeypatch.setattr(torch_backend, "_CPU_TILE", (1, 64))
    monkeypatch.setattr(triton_head, "backward_tile", lambda _: (1, 64))
    monkeypatch.setattr(triton_head, "rows_to_keep", lambda *_: 1)
    hidden, weight, labels = make_inputs((1,), 16, 20, torch.bfloat16)
    compare(backend, hidden.repeat(300, 1), weight, labels.repeat(300), upstream=torch.ones(2, 300).unbind())


@both_backends
def test_small_fp16_gradients_do_not_underflow(backend):
    hidden, weight, labels = make_inputs(dtype=torch.float16)
    compare(backend, hidden * 1024, weight / 1024, labels, upstream=(torch.zeros(37), torch.ones(37)))
    weight = (weight / 1024).requires_grad_()
    entropy = linear_logprobs(hidden * 1024, weight, labels, backend=backend)[1]
    small, large = (torch.autograd.grad(entropy.sum() * scale, weight, retain_graph=True)[0] for scale in (2**-20, 1))
    assert_near(small.float() * 2**20, large, 1e-3)


@both_backends
def test_ignored_rows_may_hold_anything(backend):
    hidden, weight, labels = make_inputs()
    labels[3], hidden[3] = -100, torch.nan
    logprobs, entropy = linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(), labels, backend=backend)
    (logprobs + entropy).sum().backward()
    assert logprobs[3] == entropy[3] == 0
    assert not hidden.grad[3].any()
    assert weight.grad.isfinite().all()


@both_backends
def test_nan_in_a_scored_row_is_not_hidden(backend):
    hidden, weight, labels = make_inputs()
    weight[7, 0] = torch.nan
    assert all(result.isnan().all() for result in linear_logprobs(hidden, weight, labels, backend=backend))


@both_backends
def test_autocast(backend):
    hidden, weight, labels = make_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        logprobs, _ = linear_logprobs(hidden.requires_grad_(), weight, labels, backend=backend)
    assert_near(logprobs, full_logits(hidden.bfloat16(), weight.bfloat16(), labels, dtype=torch.float64)[0], 1e-5)
    logprobs.sum().backward()
    assert hidden.grad.dtype == torch.float32


@pytest.mark.parametrize(("backend", "tokens", "vocab"), [("torch", 3000, 20000), slow_case("triton", 128, 3072)])
def test_never_holds_tokens_by_vocabulary(backend, tokens, vocab, monkeypatch):
    monkeypatch.setattr(triton_head, "backward_tile", lambda _: (128, 256))
    logit_grads = triton_head.logit_grads  # the interpreter leaves its arguments in reference cycles
    monkeypatch.setattr(triton_head, "logit_grads", lambda *a: (gc.collect(), logit_grads(*a))[1])
    hidden, weight, labels = make_inputs((tokens,), 8, vocab)

    def run():
        sum(linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(), labels, backend=backend)).sum().backward()
        cross_scores(hidden, weight, labels, labels % 4, (2, 2), backend=backend)

    assert 0 < workspace(run)[1] < 4 * tokens * vocab / 3


@both_backends
@pytest.mark.parametrize("label", [300, -1, 2**40])
def test_a_label_out_of_range_is_an_error(backend, label):
    hidden, weight, labels = make_inputs()
    labels[5] = label
    with pytest.raises(ValueError, match=f"labels holds {label}"):
        linear_logprobs(hidden, weight, labels, backend=backend)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden": [[1.0]]}, TypeError, "hidden must be a tensor"),
        ({"hidden": torch.zeros(37, 41)}, ValueError, "hidden has shape"),
        ({"hidden": torch.zeros(37, 40).bfloat16()}, TypeError, "autocast"),
        ({"weight": torch.zeros(300, 40, device="meta")}, ValueError, "one device"),
        ({"labels": torch.zeros(37)}, TypeError, "integers"),
        ({"bias": torch.zeros(7)}, ValueError, "bias has shape"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"softcap": float("nan")}, ValueError, "softcap"),
        ({"backend": "cuda"}, ValueError, "backend"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("hidden", "weight", "labels"), make_inputs(), strict=True))
    with pytest.raises(error, match=message):
        linear_logprobs(**arguments | change)


@both_backends
def test_cross_scores_and_their_gradients(backend):
    hidden, weight, labels = make_inputs((3, 100))
    cells = torch.randint(2, (3, 100)) * 5  # more in a cell than one block holds, and empty cells between
    labels[0, :9], cells[0, :9] = -100, -1
    options = {"bias": torch.randn(300), "temperature": 1.3, "softcap": 5.0}
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    actual = cross_scores(hidden, weight, labels, cells, shape=(2, 4), backend=backend, **options)
    logprobs, _ = full_logits(hidden, weight, labels, dtype=torch.float64, **options)
    expected = torch.stack([logprobs[cells == cell].sum() for cell in range(8)]).view(2, 4)
    assert actual.dtype == torch.float32
    assert_near(actual, expected, 1e-6)
    gradients = partial(torch.autograd.grad, inputs=leaves, grad_outputs=torch.randn(2, 4))
    for grad, wanted in zip(gradients(actual), gradients(expected), strict=True):
        assert_near(grad, wanted, 2e-5)


@both_backends
def test_cross_scores_of_nothing_and_of_bad_cells(backend):
    hidden, weight, labels = make_inputs()
    assert cross_scores(hidden[:0], weight, labels[:0], labels[:0], (1, 2), backend=backend).tolist() == [[0, 0]]
    with pytest.raises(ValueError, match="cells holds 6"):
        cross_scores(hidden, weight, labels, torch.full((37,), 6), (2, 3), backend=backend)
