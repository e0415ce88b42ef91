"""Times of our attention kernels beside FlashAttention, in training and in decoding, at Qwen2.5-3B's heads."""

from functools import partial

import numpy as np
import torch

from bench.gpu_check.rig import within
from bench.gpu_check.speed import measure
from fastragen.model.accuracy import relative_error
from fastragen_kernels.decoding.plan import Tiling, plan_reads
from fastragen_kernels.devices import upload
from fastragen_kernels.tree.flash import flashes_on
from fastragen_kernels.tree.routes import choose_route
from fastragen_kernels.tree.sources import Options, Source, Visibility
from tests.support.decoding import batch_of, groups_behind

OURS = "Triton"
ONE_PATH_EACH = "one path for each sequence"
DECODING_CASES = {  # groups, their members, the tokens that those share, and each one's own
    "8 × 16 behind 16,000": (8, 16, 16000, 200),
    "8 × 16 behind 400": (8, 16, 400, 400),
    "128 of 1,000": (128, 1, 900, 100),
    "4 of 20,000": (4, 1, 19900, 100),
}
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
    """Under a graph: beside the same kernel on one path for each sequence, and PyTorch's where nothing is shared."""
    figures = {}
    for case, shape in DECODING_CASES.items():
        steps = _decoding_steps(rig, *(2, 2, 40, 3) if rig.rehearse else shape)
        for name, step in steps.items():
            within({f"{case}: {name}": relative_error(step()[0], steps[OURS]()[0])}, 2e-2)
            figures[f"{case}: {name}"] = measure(rig, lambda step=step: step if rig.rehearse else _captured(step))
    return figures


def _captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _decoding_steps(rig, groups, members, prompt, tail):
    from fastragen_kernels.decoding.attention import decode_attention

    batch, table = batch_of(*groups_behind(groups, members, prompt, tail))
    draw = partial(torch.randn, device=rig.device, dtype=torch.bfloat16)
    heads = 2 if rig.rehearse else 16
    query, layers = draw(groups * members, heads, 128), draw(1 if rig.rehearse else _LAYERS, 2, table.max() + 1, 2, 128)
    tiling = Tiling(len(query), heads // 2, 2)
    paths, depths = upload(table, rig.device), upload(batch.lengths - 1, rig.device)

    def ours(batch):
        tables = paths, depths, upload(plan_reads(batch, tiling), rig.device), *tiling[1:]
        return lambda: [decode_attention(query, *pools, *tables, 128**-0.5, None, None) for pools in layers]

    if members > 1:
        return {OURS: ours(batch), ONE_PATH_EACH: ours(batch._replace(overlaps=0 * batch.overlaps))}
    dense = layers.index_select(2, paths).unflatten(2, (groups, -1)).transpose(3, 4)
    attend = torch.ops.aten._scaled_dot_product_flash_attention
    return {OURS: ours(batch), "PyTorch": lambda: [attend(query[:, :, None], *pools)[0][:, :, 0] for pools in dense]}
