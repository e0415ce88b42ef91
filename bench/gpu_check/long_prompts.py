"""Times of attention beside PyTorch's, and of an update behind a long prompt."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.gpu_check.rig import within
from bench.gpu_check.speed import measure
from bench.long_prompts import plain_update, replies_behind, shared_update
from fastragen.model.attention.sources import Options
from fastragen.model.attention.trunk import PieceLayout, Trunk
from fastragen.model.comparison import relative_error
from fastragen.model.forest import Target, forest_of
from fastragen.model.pieces import cut
from fastragen.model.probe import decoder_for
from fastragen.model.scoring import Scorer


def attention_speed(rig):
    """Forward and backward over one sequence, which is the only forest that the peer can take."""
    tokens, heads, size = (40, 2, 16) if rig.rehearse else (8192, 16, 128)
    (piece,) = cut(forest_of([Target([0] * (tokens + 1), [tokens])]), tokens)
    layout = PieceLayout(piece, Trunk(0), rig.device, "triton")
    torch.manual_seed(0)
    *inputs, upstream = (
        torch.randn(tokens, count, size, device=rig.device).bfloat16().requires_grad_()
        for count in (heads, 2, 2, heads)
    )

    def ours():
        return layout.attend(None, *inputs, Options(size**-0.5, None, None))

    def peer():
        by_head = (tensor.transpose(0, 1)[None] for tensor in inputs)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            output = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return output[0].transpose(0, 1)

    def gradients(attend):
        return torch.autograd.grad(attend(), inputs, upstream)

    errors = map(relative_error, gradients(ours), gradients(peer))
    figures = within(dict(zip(("d_query", "d_key", "d_value"), errors, strict=True)), 2e-2)
    for name, attend in (("ours", ours), ("PyTorch", peer)):
        figures[name] = measure(rig, lambda attend=attend: partial(gradients, attend))
    return figures


def update(rig, model_type="qwen2", prompt_tokens=8000, reply_tokens=100):
    """16 replies behind one prompt, in passes of 4,096, on four layers in bf16."""
    model = rig.make_model(model_type).to(rig.device, torch.bfloat16)
    model.set_attn_implementation("sdpa")
    sizes, budget = ((40, 384, 2, 5), 32) if rig.rehearse else ((prompt_tokens, rig.vocab, 16, reply_tokens), 4096)
    targets, scorer = replies_behind(*sizes), Scorer(decoder_for(model), budget, backend="triton")
    ways = {
        "shared": partial(shared_update, scorer, targets),
        "a sequence at a time": partial(plain_update, model, targets),
    }
    figures = within({"logprobs": relative_error(*(way() for way in ways.values()))}, 2e-2)
    return figures | {name: measure(rig, lambda way=way: way) for name, way in ways.items()}
