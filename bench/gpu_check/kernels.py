"""Each kernel against float64, or against plain PyTorch."""

import warnings
from functools import partial

import numpy as np
import torch

from bench.gpu_check.rig import within
from fastragen.engines.native.sampling import draw_tokens
from fastragen.model.accuracy import relative_error
from fastragen.model.hf.layer_sizes import RecurrenceSizes
from fastragen.startup.selfcheck import (
    check_attention,
    check_decoding,
    check_divergence,
    check_fla,
    check_flash,
    check_kernels,
    check_recurrent_decoding,
    check_sampling,
    check_truncation,
)
from fastragen_kernels import (
    Teacher,
    cross_scores,
    group_stats,
    linear_divergence,
    linear_logprobs,
    linear_loss,
    logits_logprobs,
    mi_row_stats,
)
from fastragen_kernels.tree.flash import flashes_on
from fastragen_kernels.tree.recurrence.scans import obstacle_to_fla
from tests.support import reference

_ATTENTION_SHAPES = [((16, 2), 128, None), ((14, 2), 64, None), ((8, 4), 256, 0.5)]  # heads, their size, soft cap


def random_inputs(device, tokens, width, vocab, dtype):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=device).to(dtype)
    weight = (torch.randn(vocab, width, device=device) * 3 / width**0.5).to(dtype)
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(vocab, (tokens,), device=device)


def count_waits(function):
    """How often the host waits for the GPU in a call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def reward_variance(rig, dtype):
    torch.manual_seed(0)
    ids = torch.randint(20, (3000,), device=rig.device)
    rewards = torch.randn(3000, device=rig.device).to(dtype).where(ids != 3, 0.1)
    expected = reference.group_by_group(rewards, ids, 21)
    errors = {}
    for backend in ("triton", "torch"):
        mean, variance, _ = group_stats(rewards, ids, 21, backend=backend)
        assert variance[3] == 0, f"{backend}: equal rewards have variance {variance[3]}"
        errors[backend] = relative_error(torch.stack([mean, variance]), torch.stack(expected))
    return within(errors, 1e-6)


def head(rig, width, dtype, odd=False):
    tokens, vocab = (70 if rig.rehearse else 1000), rig.vocab + 3 * odd
    hidden, weight, labels = random_inputs(rig.device, tokens, width, vocab, dtype)
    labels[::9] = -100
    options = {"bias": torch.randn(vocab, device=rig.device), "softcap": 8.0, "temperature": 0.7} if odd else {}
    upstream = tuple(torch.randn(2, tokens, device=rig.device))
    cells = torch.randint(12, (tokens,), device=rig.device)

    def run(function):
        outputs = function(hidden, weight, labels, **options)
        return *outputs, *torch.autograd.grad(outputs, (hidden, weight), upstream)

    expected = run(partial(reference.full_logits, dtype=torch.float64))
    matrix = expected[0].new_zeros(12).index_add(0, cells, expected[0]).view(3, 4)
    values, gradients = {}, {}
    for backend in ("triton", "torch"):
        actual = run(partial(linear_logprobs, backend=backend))
        again = run(partial(linear_logprobs, backend=backend))
        assert all(map(torch.equal, actual, again)), f"{backend}: two runs differ"
        errors = list(map(relative_error, actual, expected))
        scores = cross_scores(hidden, weight, labels, cells, (3, 4), backend=backend, **options)
        values |= {f"{backend} logprobs": errors[0], f"{backend} entropy": errors[1]}
        values[f"{backend} cross_scores"] = relative_error(scores, matrix)
        gradients |= {f"{backend} d_hidden": errors[2], f"{backend} d_weight": errors[3]}
        loss = linear_loss(
            hidden, weight, labels, lambda lp, h, a, b: a * lp + b * h, upstream, backend=backend, **options
        )[0]
        fused = map(relative_error, torch.autograd.grad(loss, (hidden, weight)), expected[2:])
        gradients |= dict(zip((f"{backend} three-pass d_hidden", f"{backend} three-pass d_weight"), fused, strict=True))
    return within(values, 1e-4) | within(gradients, 1e-4 if dtype == torch.float32 else 1e-2)


def divergence(rig, dtype):
    """Each kind on both back ends, from a wider teacher that disagrees sharply, and then two teachers at once."""
    tokens, width = (5, 40) if rig.rehearse else (1500, 896)  # more than one block of rows
    student = random_inputs(rig.device, tokens, width, rig.vocab, dtype)[:2]
    hidden, weight = (own.detach() for own in random_inputs(rig.device, tokens, 2 * width, rig.vocab, dtype)[:2])
    hidden, weights = 4 * hidden, torch.rand(tokens, device=rig.device)
    values, gradients = {}, {}
    for kind in ("reverse", "forward", "jsd"):
        expected = reference.full_divergence(*student, Teacher(hidden, weight, kind, None, 0.7), temperature=0.7)
        exact = torch.autograd.grad((weights * expected).sum(), student)
        for backend in ("triton", "torch"):
            loss, found = linear_divergence(*student, hidden, weight, weights, kind, temperature=0.7, backend=backend)
            values[f"{backend} {kind}"] = relative_error(found, expected)
            gradients[f"{backend} {kind} gradients"] = max(
                map(relative_error, torch.autograd.grad(loss, student), exact)
            )
    check_divergence(rig.device, dtype, ["jsd", "reverse"], 8.0, rig.vocab)
    return within(values, 1e-4) | within(gradients, 1e-4 if dtype == torch.float32 else 1e-2)


def held_logits(rig, dtype):
    torch.manual_seed(0)
    logits = (3 * torch.randn(3, 9, rig.vocab + 1, device=rig.device)).to(dtype).requires_grad_()
    labels = torch.randint(rig.vocab, (3, 8), device=rig.device)
    logprobs = logits[:, :-1].double().log_softmax(-1)
    expected = logprobs.gather(2, labels[..., None])[..., 0] - (logprobs.exp() * logprobs).sum(2)
    actual = sum(logits_logprobs(logits[:, :-1], labels, backend="triton"))
    (grad,), (expected_grad,) = (torch.autograd.grad(x.sum(), logits) for x in (actual, expected))
    rows = (torch.stack(mi_row_stats(logits[0, :8], labels[0], backend=b)) for b in ("triton", "torch"))
    values = within({"values": relative_error(actual, expected), "MI rows": relative_error(*rows)}, 1e-4)
    return values | within({"gradient": relative_error(grad, expected_grad)}, 1e-4 if dtype == torch.float32 else 1e-2)


def waits(rig):
    """The forward pass waits once, for the labels."""
    hidden, weight, labels = random_inputs(rig.device, 300, 896, rig.vocab, torch.bfloat16)
    counts = {}
    for name, function in (
        ("linear_logprobs", linear_logprobs),
        ("linear_loss", partial(linear_loss, loss_fn=torch.add)),
    ):
        function(hidden, weight, labels)[0].sum().backward()  # compiles
        counts[name] = count_waits(lambda function=function: function(hidden, weight, labels)[0].sum().backward())
    return within(counts, 1)


def large_offsets(rig):
    """Rows × vocabulary and rows × width both pass 2^31; the last rows must still be right."""
    hidden, weight, labels = random_inputs(rig.device, 2**31 // 3584 + 300, 3584, 4096, torch.bfloat16)
    logprobs, _ = linear_logprobs(hidden, weight, labels, backend="triton")
    (grad,) = torch.autograd.grad(logprobs.sum(), hidden)
    tail = hidden[-200:].detach().requires_grad_()
    expected, _ = reference.full_logits(tail, weight, labels[-200:], dtype=torch.float64)
    (expected_grad,) = torch.autograd.grad(expected.sum(), tail)
    values = within({"logprobs": relative_error(logprobs[-200:], expected)}, 1e-4)
    return values | within({"d_hidden": relative_error(grad[-200:], expected_grad)}, 1e-2)


def attention(rig, dtype):
    """Two branches behind a trunk, forward and backward, with and without a window."""
    for heads, head_size, softcap in [((2, 1), 16, 0.5)] if rig.rehearse else _ATTENTION_SHAPES:
        check_attention(rig.device, dtype, head_size, softcap, heads, length=40 if rig.rehearse else 1100)
    return {}


def flash_attention(rig):
    """Each implementation that this machine has, with sinks at gpt-oss's size."""
    for flash in flashes_on(rig.device):
        for heads, head_size, _ in _ATTENTION_SHAPES:
            check_flash(rig.device, torch.bfloat16, head_size, heads, head_size == 64, flash)
    return {"checked": [flash.name for flash in flashes_on(rig.device)]}


def decoding(rig, dtype):
    for heads, head_size, softcap in _ATTENTION_SHAPES:
        check_decoding(rig.device, dtype, head_size, softcap, heads)
    return {}


def sampling(rig):
    """Beside PyTorch's sampler in float64. Rounding may move a draw that is near a border to the next token."""
    check_sampling(rig.device, rig.vocab)
    torch.manual_seed(0)
    count = 4 if rig.rehearse else 256
    logits = 5 * torch.randn(count, rig.vocab, device=rig.device)
    settings = np.resize([(1, 1, 0), (0, 1, 0), (0.7, 0.9, 0), (1.3, 0.95, 50)], (count, 3))
    draws = np.vstack([np.arange(count), np.random.default_rng(0).random(count), settings.T])
    actual, expected = draw_tokens(logits, draws, True), draw_tokens(logits.double(), draws, False)
    is_equal = actual[:, 0] == expected[:, 0]
    others = within({"share of other tokens": 1 - is_equal.double().mean().item()}, 0.02)
    return others | within({"logprobs": relative_error(actual[is_equal, 1], expected[is_equal, 1])}, 1e-4)


def token_sets(rig, dtype):
    check_truncation(rig.device, rig.vocab)
    for width, softcap in [(next(iter(rig.widths.values())), None), (100, 8.0)]:
        check_kernels(rig.device, dtype, width, softcap, vocab=rig.vocab, is_masked=True)
    return {}


def wide_heads_and_sinks(rig):
    """Gemma 4's heads and gpt-oss's, in training and in decoding."""
    for heads, head_size, has_sinks in (
        [((2, 1), 16, True)] if rig.rehearse else [((8, 2), 512, False), ((64, 8), 64, True)]
    ):
        sizes = rig.device, torch.bfloat16, head_size, None, heads
        check_attention(*sizes, length=20 if rig.rehearse else 600, has_sinks=has_sinks)
        check_decoding(*sizes, has_sinks=has_sinks)
    return {}


def recurrent_decoding(rig):
    for layer in _recurrences(rig):
        for dtype in (torch.bfloat16, torch.float32):
            check_recurrent_decoding(rig.device, dtype, layer)
    return {}


def fla(rig, is_delta_rule):
    if obstacle := obstacle_to_fla(rig.device, is_delta_rule):
        return {"status": "skipped", "reason": obstacle}
    (layer,) = (layer for layer in _recurrences(rig) if layer.is_delta_rule == is_delta_rule)
    check_fla(rig.device, torch.bfloat16, layer, (1100, 130, 64, 2))
    check_fla(rig.device, torch.bfloat16, layer, (1, 1, 1))
    return {}


def _recurrences(rig):
    """Qwen3.5's and Nemotron's."""
    heads = 1 if rig.rehearse else 32
    return RecurrenceSizes(0, 0, heads, 128, 128, True), RecurrenceSizes(0, 0, heads, 128, 64, False)
