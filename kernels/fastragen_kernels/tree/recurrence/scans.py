"""Scan a linear recurrence over several runs of tokens: by fla's kernels on a GPU, or in PyTorch anywhere."""

from collections.abc import Callable
from functools import cache, lru_cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from fastragen_kernels.devices import upload, uses_triton
from fastragen_kernels.tree.recurrence.protocol import Steps

# Given the runs end to end, the state before each, and their descending lengths: the outputs, and the state after each.
Scan = Callable[[Steps, Tensor, tuple[int, ...]], tuple[Tensor, Tensor]]

LONGEST_CHUNK = 64
_NORM_EPSILON = 1e-6  # fla's, and so that of the models


def choose_scan(backend: str, device: torch.device, dtype: torch.dtype, is_delta_rule: bool) -> Scan:
    can_use_fla = suits_fla(backend, device, dtype) and obstacle_to_fla(device, is_delta_rule) is None
    return scan_with_fla if can_use_fla else scan_in_torch


def suits_fla(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """In fp32 its kernels would round to TF32."""
    return device.type == "cuda" and dtype.itemsize == 2 and uses_triton(backend, device)


def fla_runs_on_any_gpu(is_delta_rule: bool) -> bool:
    """Whether fla-core is installed, and can run this kind of layer on Hopper too.

    There Triton before 3.7.1 miscompiles a backward kernel that Mamba layers use, and the delta rule does not.
    """
    if find_spec("fla") is None or find_spec("triton") is None:
        return False
    import triton

    return is_delta_rule or torch.torch_version.TorchVersion(triton.__version__) >= "3.7.1"


@cache
def obstacle_to_fla(device: torch.device, is_delta_rule: bool) -> str | None:
    if find_spec("fla") is None:
        return "`pip install 'fastragen[recurrent]'` makes them faster"
    if torch.cuda.get_device_capability(device)[0] == 9 and not fla_runs_on_any_gpu(is_delta_rule):
        return "on this GPU, fla-core needs Triton 3.7.1 or later for Mamba layers"
    return None


def scan_with_fla(steps: Steps, states: Tensor, lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    on_host, on_device = _bounds(lengths, states.device)
    inputs = [tensor[None] for tensor in steps if tensor is not None]
    runs = {"initial_state": states, "output_final_state": True, "cu_seqlens": on_device, "cu_seqlens_cpu": on_host}
    if steps.rate is None:
        output, final = chunk_simple_gla(*inputs, scale=1.0, **runs)
    else:
        output, final = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **runs)
    return output.squeeze(0), final


@lru_cache(64)
def _bounds(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Every layer gets the same tensors, since fla keeps its plans by their identity."""
    bounds = np.cumsum([0, *lengths])
    return torch.from_numpy(bounds), upload(bounds, device)


def scan_in_torch(steps: Steps, states: Tensor, lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    with torch.autocast(states.device.type, enabled=False):
        query, key, value, log_decay = (tensor.to(states.dtype) for tensor in steps[:4])
        rate = None
        if steps.rate is not None:
            query, key, rate = _unit(query) * query.shape[2] ** -0.5, _unit(key), steps.rate.to(states.dtype)
        wide = Steps(query, key, value, log_decay, rate)
        output, final = _one_step(wide, states) if lengths[0] == 1 else _by_chunks(wide, states, lengths)
    return output.to(steps.value.dtype), final


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(2, keepdim=True) + _NORM_EPSILON).rsqrt()


def _one_step(steps: Steps, states: Tensor) -> tuple[Tensor, Tensor]:
    states = states * steps.log_decay.exp()[..., None, None]
    added = steps.value[:, :, None]
    if steps.rate is not None:
        added = (added - steps.key[:, :, None] @ states) * steps.rate[..., None, None]
    states = torch.addcmul(states, steps.key[..., None], added)
    return (steps.query[:, :, None] @ states).squeeze(2), states


def _by_chunks(steps: Steps, states: Tensor, lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Within a chunk tokens meet as in attention, which is done for all chunks at once. Only the states go in turn.

    Tensors are [chunks, heads, tokens, ...], with the first chunks of all runs before the second ones.
    """
    rows, places, counts = _chunks(lengths, states.device)

    def chunked(tensor: Tensor) -> Tensor:
        padded = torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])  # a token of zeros changes nothing
        return padded.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2).contiguous()

    query, key, value, log_decay = map(chunked, steps[:4])
    faded = log_decay.cumsum(2)[..., None]  # from the start of the chunk
    is_later = torch.ones(rows.shape[1], rows.shape[1], dtype=torch.bool, device=rows.device).triu(1)
    between = (faded - faded.mT).masked_fill(is_later, -torch.inf).exp()
    parts = [value, query * faded.exp(), query @ key.mT * between, key * between[:, :, -1, :, None]]
    parts.append(faded[:, :, -1:].exp())
    if steps.rate is not None:
        # What a token adds depends on what those before it added, which makes a triangular system.
        rate = chunked(steps.rate)
        system = key @ key.mT * between * rate[..., None]
        solution = torch.linalg.solve_triangular(system, rate.diag_embed(), upper=False, unitriangular=True)
        parts += [solution, key * faded.exp()]

    outputs = []
    finals = []
    for own in zip(*(part.split(counts) for part in parts), strict=True):
        added, reading, attention, writing, fading, *delta = own
        if len(added) < len(states):
            states, ended = states.split([len(added), len(states) - len(added)])
            finals.append(ended)
        if delta:
            added = delta[0] @ (added - delta[1] @ states)
        outputs.append(reading @ states + attention @ added)
        states = torch.addcmul(writing.mT @ added, states, fading)
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, places)
    return output, torch.cat([states, *finals[::-1]])


@lru_cache(64)
def _chunks(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, list[int]]:
    """Return the chunks' rows, each row's place among those, and how many runs have a first, a second... chunk."""
    total = sum(lengths)
    size = min(LONGEST_CHUNK, lengths[0], 2 * total // len(lengths))
    stops = np.cumsum(lengths)
    turns, runs = (np.arange(0, lengths[0], size)[:, None] < lengths).nonzero()
    rows = ((stops - lengths)[runs] + turns * size)[:, None] + np.arange(size)
    rows[rows >= stops[runs, None]] = total
    places = rows.ravel().argsort(kind="stable")[:total]
    return upload(rows, device), upload(places, device), np.bincount(turns).tolist()
