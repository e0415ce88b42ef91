"""A few seconds' comparison of the GPU code with plain PyTorch, before a run trusts it."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.native.sampling import draw_tokens
from fastragen.engines.protocol import Sampling
from fastragen.engines.restriction import Restriction
from fastragen.model.accuracy import compare
from fastragen.model.hf.layer_sizes import RecurrenceSizes
from fastragen.model.token_sets import masks_for
from fastragen_kernels import Teacher, cross_scores, group_stats, linear_logprobs, linear_loss, mi_row_stats
from fastragen_kernels.decoding.plan import Tiling, plan_reads
from fastragen_kernels.decoding.runs import Batch, spread
from fastragen_kernels.devices import upload
from fastragen_kernels.masks import ban_others, masks_of
from fastragen_kernels.tree import (
    Flash,
    Options,
    Scan,
    Source,
    Steps,
    Visibility,
    choose_route,
    scan_in_torch,
    scan_with_fla,
)

_USE_TORCH = "Set train.kernels=torch to train without Triton, and please report this with your GPU and versions."
_WITHOUT_FLASH = "Set train.flash_attention=false to do without it, and please report this with your GPU and versions."
_DECODE_IN_TORCH = "Set rollout.cuda_graphs=false and train.kernels=torch to do without it."


def check_kernels(
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    softcap: float | None,
    tried: str = "triton",
    vocab: int = 1000,
    has_bias: bool = False,
    is_masked: bool = False,
) -> None:
    """Check the very binaries that a model's head will use, at sizes that are no multiple of a tile."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    # Of the vocabulary's size, Triton compiles in only whether 16 divides it. In float64 all of it would not fit.
    tokens = 150
    vocab = 1008 + vocab % 16
    hidden = draw(tokens, width).to(device, dtype)
    weight = (draw(vocab, width) * 3 / width**0.5).to(device, dtype)
    upstream = draw(2, tokens).to(device)
    index = torch.arange(tokens, device=device)
    labels = index * 37 % vocab
    bias = draw(vocab).to(device, dtype) if has_bias else None
    allowed = masks_of((draw(tokens, vocab) > 1).to(device).scatter_(1, labels[:, None], True)) if is_masked else None

    def run(backend: str, precision: torch.dtype) -> dict[str, Tensor]:
        inputs = hidden.to(precision, copy=True).requires_grad_(), weight.to(precision, copy=True).requires_grad_()
        head: dict[str, Any] = {"bias": None if bias is None else bias.to(precision), "softcap": softcap}
        head |= {"temperature": 0.7, "backend": backend}
        logprobs, entropy = linear_logprobs(*inputs, labels, **head, allowed=allowed)
        d_hidden, d_weight = torch.autograd.grad((logprobs, entropy), inputs, tuple(upstream))
        loss, _, _ = linear_loss(
            *inputs, labels, lambda lp, h, a, b: a * lp + b * h, tuple(upstream), **head, allowed=allowed
        )
        fused_d_hidden, fused_d_weight = torch.autograd.grad(loss, inputs)
        return {
            "log-probs": logprobs,
            "entropy": entropy,
            "gradient of the hidden states": d_hidden,
            "gradient of the head": d_weight,
            "three-pass gradient of the hidden states": fused_d_hidden,
            "three-pass gradient of the head": fused_d_weight,
            "MI marginals": mi_row_stats(upstream.double(), index[:2], backend=backend).marginal.float(),
            "MI matrix": cross_scores(*inputs, labels, index % 12, (3, 4), **head),
            "reward variance": group_stats(upstream[0], index % 7, backend=backend)[1],
        }

    # In float64, so that a TF32 setting cannot make the reference the less exact of the two.
    subject, advice = ("Triton", _USE_TORCH) if tried == "triton" else ("The tiled path", "Please report this.")
    compare(subject, partial(run, tried, dtype), run("torch", torch.float64), advice)


def check_divergence(
    device: torch.device, dtype: torch.dtype, kinds: list[str], softcap: float | None, vocab: int
) -> None:
    """Check a loss with a teacher of each of these kinds. The first has fewer tokens than the student."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    tokens, width, vocab = 9, 32, 2256 + vocab % 16
    heads = [(draw(tokens, width), draw(size, width) / 2) for size in (vocab, vocab - 16, vocab)]
    labels = torch.arange(tokens, device=device) * 37

    def run(backend: str, precision: torch.dtype) -> dict[str, Tensor]:
        student, *others = ([own.to(device, dtype).to(precision, copy=True) for own in head] for head in heads)
        hidden, weight = (own.requires_grad_() for own in student)
        teachers = [Teacher(own[0], own[1], kind) for own, kind in zip(others, kinds, strict=False)]
        head: dict[str, Any] = {"temperature": 0.7, "softcap": softcap, "backend": backend, "teachers": teachers}
        loss, *values = linear_loss(hidden, weight, labels, lambda lp, h, *rest: lp + h + sum(rest[::2]), **head)
        d_hidden, d_weight = torch.autograd.grad(loss, (hidden, weight))
        return {
            "values": torch.stack(values),
            "gradient of the hidden states": d_hidden,
            "gradient of the head": d_weight,
        }

    compare("The divergence kernel", partial(run, "triton", dtype), run("torch", torch.float64), _USE_TORCH)


def check_attention(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    softcap: float | None,
    heads: tuple[int, int] = (4, 2),
    length: int = 300,
    has_sinks: bool = False,
    flash: Flash | None = None,
) -> None:
    """Check Triton's attention, on two branches behind a trunk. `heads` counts those of queries and of keys.

    Each of the three has `length` tokens. With 300, there are tiles that need a mask and tiles that do not.
    """
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    query, upstream = draw(2, 2 * length, heads[0], head_size).to(device, dtype)
    states = [draw(2, rows, heads[1], head_size).to(device, dtype) for rows in (2 * length, length)]
    sinks = 3 * draw(heads[0]).to(device, dtype) if has_sinks else None
    rows = np.arange(2 * length)
    depths = length + rows % length
    own = Visibility(rows, (rows // length + 1) * length, depths, depths, device)
    of_trunk = Visibility(np.zeros(length, np.int64), np.full(length, 2 * length), rows[:length], depths, device)

    def run(backend: str, precision: torch.dtype) -> dict[str, Tensor]:
        route = choose_route(backend, device, precision, flash)
        sources = [
            Source(key.to(precision, copy=True), value.to(precision, copy=True), visibility)
            for (key, value), visibility in zip(states, (own, of_trunk), strict=True)
        ]
        results = {}
        for window in (None, length // 3):
            inputs = query.to(precision, copy=True), sources, Options(0.1, window, softcap, sinks)
            attended = route.forward(*inputs)
            gradients = [torch.zeros_like(pair, dtype=torch.promote_types(precision, torch.float32)) for pair in states]
            d_query = route.backward(*inputs, attended, upstream.to(precision, copy=True), gradients)
            results[f"output (window {window})"] = attended.output
            results[f"gradient of the queries (window {window})"] = d_query
            results[f"gradient of the keys and values (window {window})"] = torch.cat(gradients, 1).to(precision)
        return results

    subject, advice = ("Triton's attention", _USE_TORCH) if flash is None else (flash.name, _WITHOUT_FLASH)
    compare(subject, partial(run, "triton", dtype), run("torch", torch.float64), advice)


def check_flash(
    device: torch.device, dtype: torch.dtype, head_size: int, heads: tuple[int, int], has_sinks: bool, flash: Flash
) -> None:
    """Check causal and whole rectangles, and their merging. Under the window, all pairs stay with our kernels."""
    check_attention(device, dtype, head_size, None, heads, flash.shortest_side + 7, has_sinks, flash)


def check_decoding(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    softcap: float | None,
    heads: tuple[int, int] = (6, 2),
    window: int | None = 16,
    has_sinks: bool = False,
) -> None:
    """Check the decoding kernel with and without the model's window. All of these sizes are compiled in.

    Two sequences share a prefix, and have so many drafts that it gets a wide tile. A third shares nothing.
    """
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shared = (window or 0) + 124
    lengths = np.array([shared + 20, shared + 3, 34])
    batch = Batch(lengths.cumsum() - lengths, lengths, np.array([0, shared, 0]), np.array([15, 2, 1]))
    paths = np.random.default_rng(0).permutation(lengths.sum())
    paths[batch.starts[1] :][:shared] = paths[:shared]
    owners, numbers = spread(batch.queries)
    depths = (lengths - batch.queries)[owners] + numbers
    sizes = (len(depths), heads[0]), (len(paths), heads[1]), (len(paths), heads[1])
    query, key, value = (draw(rows, count, head_size).to(device, dtype) for rows, count in sizes)
    sinks = 3 * draw(heads[0]).to(device, dtype) if has_sinks else None
    cases = {f"output (window {size})": Options(0.1, size, softcap, sinks) for size in (None, window)}

    def run() -> dict[str, Tensor]:
        from fastragen_kernels.decoding.attention import decode_attention, store_keys

        pools = torch.zeros_like(key), torch.zeros_like(value)
        store_keys(key, value, torch.arange(len(paths), device=device), *pools)
        tiling = Tiling(len(depths), heads[0] // heads[1], heads[1])
        tables = [upload(array, device) for array in (paths.astype(np.int32), depths, plan_reads(batch, tiling))]
        return {name: decode_attention(query, *pools, *tables, *tiling[1:], *case) for name, case in cases.items()}

    sequences, key_depths = spread(lengths)
    stop = batch.queries.cumsum()[sequences]
    first = stop - np.minimum(batch.queries[sequences], lengths[sequences] - key_depths)
    source = Source(key.double(), value.double(), Visibility(first, stop, key_depths, depths, device, paths))
    expected = {
        name: choose_route("torch", query.device, torch.float64).forward(query.double(), [source], options).output
        for name, options in cases.items()
    }
    compare("The decoding kernel", run, expected, _DECODE_IN_TORCH)


def check_sampling(device: torch.device, vocab: int) -> None:
    """Check the sampling kernel at the model's vocabulary, plainly, with top-k and top-p, and greedily."""
    logits = torch.linspace(-4, 0, vocab, device=device)[None]
    # Three tokens hold nearly all the mass, and each draw is far from their borders, so rounding cannot move it.
    logits[0, [1, vocab // 2, vocab - 1]] = torch.tensor([15.0, 15.5, 14.5], device=device)
    draws = np.array([[0, 0.93, 1, 1, 0], [0, 0.1, 0.7, 1, 2], [0, 0.93, 1, 0.7, 0], [0, 0.1, 0, 1, 0]]).T

    def run(logits: Tensor, has_kernel: bool) -> dict[str, Tensor]:
        tokens, logprobs = draw_tokens(logits, draws, has_kernel).T
        return {"tokens": logits[0, tokens.long()].float(), "log-probs": logprobs.float()}

    compare("The sampling kernel", partial(run, logits, True), run(logits.double(), False), _DECODE_IN_TORCH)


def check_truncation(device: torch.device, vocab: int) -> None:
    """Check the kernel that cuts logits down to the sets that are kept for the trainer."""
    logits = torch.linspace(-4, 0, vocab, device=device).repeat(3, 1)
    logits[:, [1, vocab // 2, vocab - 1]] = torch.tensor([15.0, 15.5, 14.5], device=device)
    samplings = [Sampling(0.7, 1, 3, True), Sampling(1, 0.6, None, True), Sampling(1, 0.1, 2, True)]

    def run(has_kernel: bool) -> dict[str, Tensor]:
        restriction = Restriction(own := logits.clone(), [None] * 3, samplings, has_kernel)
        is_kept = own.isfinite().cpu()  # which also waits for the sets
        sets = masks_for([restriction.set_for(row) for row in range(3)], vocab, is_kept.device)
        return {"tokens": is_kept.float(), "sets": ban_others(torch.zeros(3, vocab), sets).exp()}

    compare("The kernel for top-k and top-p", partial(run, True), run(False), _USE_TORCH)


def check_recurrent_decoding(device: torch.device, dtype: torch.dtype, layer: RecurrenceSizes) -> None:
    steps, states = _random_steps(device, dtype, layer, tokens=3, runs=3)
    output, final = scan_in_torch(steps, states.double(), (1, 1, 1))

    def run() -> dict[str, Tensor]:
        from fastragen_kernels.decoding.recurrence import decode_recurrence

        pool = torch.cat([torch.zeros_like(states), states])
        targets, sources = torch.arange(6, device=device).view(2, 3)
        return {"output": decode_recurrence(*steps, pool, sources, targets), "states": pool[:3]}

    compare("The recurrent decoding kernel", run, {"output": output, "states": final}, _DECODE_IN_TORCH)


def check_fla(
    device: torch.device, dtype: torch.dtype, layer: RecurrenceSizes, lengths: tuple[int, ...] = (150, 64, 2)
) -> None:
    """Check runs of several lengths that start from given states, with gradients from their final states too."""
    steps, states = _random_steps(device, dtype, layer, sum(lengths), len(lengths))
    inputs = {f"gradient of the {name}": x for name, x in steps._asdict().items() if x is not None}
    inputs["gradient of the states"] = states
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]

    def run(scan: Scan, precision: torch.dtype) -> dict[str, Tensor]:
        output, final = scan(steps, states.to(precision), lengths)
        gradients = torch.autograd.grad([output, final], leaves, [steps.value.flip(0), states.to(final).flip(0)])
        results = {"output": output, "final states": final, **dict(zip(inputs, gradients, strict=True))}
        return {name: result.to(dtype) for name, result in results.items()}  # its matmuls round to that

    advice = "Uninstall fla-core to train without it, and please report this with your GPU and versions."
    compare("fla-core", partial(run, scan_with_fla, torch.float32), run(scan_in_torch, torch.float64), advice)


def _random_steps(
    device: torch.device, dtype: torch.dtype, layer: RecurrenceSizes, tokens: int, runs: int
) -> tuple[Steps, Tensor]:
    """Inputs in the dtypes that a model gives them, and a state for each run."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    sizes = layer.key_size, layer.key_size, layer.value_size
    query, key, value = (draw(tokens, layer.heads, size).to(device, dtype) for size in sizes)
    decay, rate = draw(2, tokens, layer.heads).sigmoid().to(device)
    steps = Steps(query, key, value, -decay / 10, rate.to(dtype) if layer.is_delta_rule else None)
    return steps, draw(runs, *steps.state_shape).to(device)
