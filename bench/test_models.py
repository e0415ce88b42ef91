"""A model with recurrent layers: `pytest bench/test_models.py`."""

import torch

from bench.conftest import DEVICE, timed
from bench.long_prompts import plain_update, replies_behind, shared_update
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from tests.support.synthetic import QWEN35_08B, random_model


def test_update(note):
    """Four layers of Qwen3.5-0.8B, which is one turn of its pattern, and its whole vocabulary."""
    model = random_model("qwen3_5_text", attention="sdpa", **QWEN35_08B | {"num_hidden_layers": 4}).to(DEVICE)
    targets = replies_behind(1000, model.config.vocab_size, reply_tokens=50)
    decoder = decoder_for(model)
    warm_up = replies_behind(100, model.config.vocab_size, replies=1, reply_tokens=10)
    plain_update(model, warm_up)
    shared_update(Scorer(decoder, 4096), warm_up)
    plain, expected = timed(lambda: plain_update(model, targets))
    for budget in (4096, 1024):
        scorer = Scorer(decoder, budget)
        ours, logprobs = timed(lambda scorer=scorer: shared_update(scorer, targets))
        note(
            f"Qwen3.5's update, 16 replies of 50 behind 1,000, {DEVICE}, budget {budget}: fastragen {ours:.1f} s, "
            f"{dict(scorer.costs.take())}; a sequence at a time {plain:.1f} s; {plain / ours:.1f}×"
        )
        torch.testing.assert_close(logprobs, expected, rtol=1e-4, atol=1e-4)
