"""Times of our attention kernels beside FlashAttention, in training and in decoding, at Qwen2.5-3B's heads."""

from functools import partial

import numpy as np
import torch

from bench.gpu_check.rig import within
from bench.gpu_check.speed import measure
from fastragen.model.attention.flash import flashes_on
from fastragen.model.attention.routes import choose_route
from fastragen.model.attention.sources import Options, Source, Visibility
from fastragen.model.devices import relative_error, upload

OURS = "Triton"
_LAYERS = 12  # with keys of their own, so that no call finds them in the L2 cache


def training(rig):
    """Forward and backward, on our kernels alone and with each implementation taking the large rectangles."""
    unit, heads, size = (8, 2, 16) if rig.rehearse else (4096, 16, 128)
    options = Options(size**-0.5, None, None)
    figures = {}
    for case, tokens, trunk in (("one sequence", 2 * unit, 0), ("behind a trunk", unit, 4 * unit)):
        torch.manual_seed(0)
        query, upstream = torch.randn(2, tokens, heads, size, device=rig.device).bfloat16()
        rows = np.arange(tokens)
        ranges = [(rows, rows + trunk), *[(np.zeros(trunk, np.int64), np.arange(trunk))] * bool(trunk)]
        sources = [
            Source(
                *torch.randn(2, len(first), 2, size, device=rig.device).bfloat16(),
                Visibility(first, np.full(len(first), tokens), depths, rows + trunk, rig.device),
            )
            for first, depths in ranges
        ]
        ways = {
            flash.name if flash else OURS: partial(
                _both_ways, choose_route("triton", rig.device, query.dtype, flash), query, sources, options, upstream
            )
            for flash in (None, *flashes_on(rig.device))
        }
        for name, way in ways.items():
            within({name: max(map(relative_error, way(), ways[OURS]()))}, 2e-2)
            figures[f"{case}: {name}"] = measure(rig, lambda way=way: way)
    return figures


def _both_ways(route, query, sources, options, upstream):
    attended = route.forward(query, sources, options)
    gradients = [source.key.new_zeros(2, *source.key.shape, dtype=torch.float32) for source in sources]
    return attended.output, route.backward(query, sources, options, attended, upstream, gradients), *gradients


def decoding(rig):
    """Under a graph, beside PyTorch's flash decoding. The sequences share nothing, as that cannot."""
    figures = {}
    for sequences, length in ((128, 1000), (16, 1000), (4, 20000)):
        for name, step in _decoding_steps(rig, sequences, length).items():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            figures[f"{sequences} of {length:,}: {name}"] = measure(rig, lambda graph=graph: graph.replay)
    return figures


def _decoding_steps(rig, sequences, length):
    from fastragen_kernels.decoding import decode_attention

    draw = partial(torch.randn, device=rig.device, dtype=torch.bfloat16)
    query, layers = draw(sequences, 16, 128), draw(_LAYERS, 2, sequences, length, 2, 128)
    places = (
        np.arange(sequences * length, dtype=np.int32),
        np.arange(sequences) * length,
        np.full(sequences, length - 1),
    )
    places = [upload(array, rig.device) for array in places]

    def ours():
        return [decode_attention(query, *cache.flatten(1, 2), *places, 128**-0.5, None, None) for cache in layers]

    def peer():
        attend = torch.ops.aten._scaled_dot_product_flash_attention
        return [attend(query[:, :, None], *cache.transpose(2, 3))[0][:, :, 0] for cache in layers]

    within({"output": relative_error(ours()[0], peer()[0])}, 2e-2)
    return {OURS: ours, "PyTorch": peer}
