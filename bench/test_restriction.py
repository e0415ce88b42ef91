"""What drawing from fewer tokens costs: a rollout under a schema or top-p, and the head under masks."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.conftest import DEVICE, timed
from bench.steps import MODEL
from fastragen.config.schema import RolloutConfig
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.protocol import Sampling
from fastragen.model.hf.probe import decoder_for
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.grammar import Guide, grammar_for
from fastragen.rollout.formats.grammar_rules import Form
from fastragen.rollout.formats.protocol import Brief
from fastragen_kernels import linear_loss
from fastragen_kernels.masks import masks_of
from tests.support.generation import request

TOKENS, ROUNDS = 48, 3
_STEP = {
    "type": "object",
    "properties": {"why": {"type": "string"}, "move": {"enum": ["up", "down"]}, "squares": {"type": "integer"}},
    "required": ["why", "move", "squares"],
    "additionalProperties": False,
}
PLAN = {"type": "array", "items": _STEP, "minItems": 8}  # so that no reply ends early


@pytest.mark.parametrize("sequences", [16, 64])
def test_a_rollouts_time_for_each_token(sequences, note):
    """Prompts all differ and there are no drafts, so that a grammar gains nothing from making replies alike."""
    chat = ChatFormat(AutoTokenizer.from_pretrained(MODEL), RolloutConfig())
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    engine = NativeEngine(decoder_for(model), 4096, cuda_graphs=DEVICE == "cuda")
    prompts = [chat.first_prompt(Brief(), f"Plan your moves, in JSON, to square {n}.") for n in range(sequences)]

    def decode(sampling, reasoning=None):
        with engine.awake():
            for key, prompt in enumerate(prompts):
                guide = reasoning and Guide(grammar_for(Form(PLAN), reasoning, chat))
                item = replace(request(prompt, key, TOKENS + 1), sampling=sampling)
                engine.submit(key, replace(item, allowed=guide and partial(guide.allowed, [])))
            engine.step()  # the prefill
            seconds, finished = timed(lambda: [own for _ in range(TOKENS + 1) for own in engine.step()])
        assert [len(completion.tokens) for _, completion in finished] == [TOKENS + 1] * sequences
        return seconds

    plain = Sampling(is_trained_on=True)
    ways = {
        "plain": partial(decode, plain),
        "a schema": partial(decode, plain, "none"),
        "the reasoning before a schema": partial(decode, plain, "open"),
        "top-p 0.95": partial(decode, replace(plain, top_p=0.95)),
    }
    rounds = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    best = {name: min(own[name] for own in rounds) for name in ways}
    ratios = ", ".join(f"{name} {seconds / best['plain']:.2f}×" for name, seconds in list(best.items())[1:])
    note(f"a decoding step of {sequences} sequences takes {best['plain'] / TOKENS * 1000:.0f} ms; under {ratios}")
    assert best["a schema"] <= 1.15 * best["plain"]


def test_the_head_under_masks(note):
    hidden, weight = (torch.randn(rows, 896, device=DEVICE).div_(6).requires_grad_() for rows in (1024, 151936))
    labels = torch.randint(len(weight), (len(hidden),), device=DEVICE)
    is_allowed = torch.rand(len(hidden), len(weight), device=DEVICE) < 0.001
    allowed = masks_of(is_allowed.scatter_(1, labels[:, None], True))

    def seconds(**options):
        return timed(lambda: linear_loss(hidden, weight, labels, torch.add, **options)[0].backward())[0]

    plain, masked = map(min, zip(*((seconds(), seconds(allowed=allowed)) for _ in range(ROUNDS)), strict=True))
    note(f"linear_loss under masks takes {masked / plain:.2f}× its {plain:.1f} s without")
