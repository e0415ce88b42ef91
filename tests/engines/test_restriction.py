"""The native engine under grammars, top-k and top-p."""

from dataclasses import replace

import pytest
import torch

from fastragen.engines.native.engine import NativeEngine
from fastragen.model.hf.probe import decoder_for
from tests.support.generation import completions_of, generate, launching_ahead
from tests.support.restricted import assert_drawn_from_its_sets, mixed_requests
from tests.support.synthetic import random_model
from tests.support.tiers import slow_case


def make_engine(model, kind):
    options = {"drafts": {"drafts": 3}, "triton": {"backend": "triton"}}.get(kind, {})
    engine = NativeEngine(decoder_for(model), 1000, **options)
    assert engine.decoder.shares_prefixes == (model.config.model_type != "bloom")
    return launching_ahead(engine) if kind == "ahead" else engine


@pytest.mark.parametrize("kind", ["plain", "drafts", "ahead", "padded", slow_case("triton")])
def test_tokens_are_drawn_from_the_sets_that_are_kept_whatever_is_beside_them(kind):
    model = random_model("bloom" if kind == "padded" else "qwen2")
    requests = mixed_requests(max_tokens=5 if kind == "triton" else 9)
    alone = [completions_of(make_engine(model, "plain"), [item])[0] for item in requests]
    engine = make_engine(model, kind)
    engine.recall([item.prompt + own.tokens[:5] + [7, 8] for item, own in zip(requests, alone, strict=True)])
    for item, completion, expected in zip(requests, completions_of(engine, requests), alone, strict=True):
        assert_drawn_from_its_sets(model, item, completion)
        assert (completion.tokens, completion.sets) == (expected.tokens, expected.sets)


@pytest.mark.parametrize("kind", ["plain", "ahead"])
def test_a_reply_that_is_broken_off_keeps_its_sets_and_newcomers_join_it(kind):
    model = random_model()
    engine, requests = make_engine(model, kind), mixed_requests()
    with engine.awake():
        for key, item in enumerate(requests):
            engine.submit(key, item)
            assert key % 2 == 0 or not engine.step()
        begun = engine.unfinished()
    assert begun[0].sets
    with engine.awake():
        completions = generate(engine, [replace(item, begun=begun[key]) for key, item in enumerate(requests)])
    for item, completion in zip(requests, completions, strict=True):
        assert_drawn_from_its_sets(model, item, completion)


@pytest.mark.parametrize("kind", ["plain", slow_case("triton")])
def test_broken_logits_are_not_hidden_by_a_set(kind):
    model = random_model()
    engine = make_engine(model, kind)
    with torch.no_grad():
        model.lm_head.weight[5] = torch.nan
    with pytest.raises(Exception, match="logits are not finite"):
        completions_of(engine, mixed_requests()[2:3])
