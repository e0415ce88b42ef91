"""The time of an update behind a long prompt."""

from functools import partial

import torch

from bench.gpu_check.rig import within
from bench.gpu_check.speed import measure
from bench.long_prompts import plain_update, replies_behind, shared_update
from fastragen.model.accuracy import relative_error
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer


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
