"""What the native engine's cache keeps and evicts, and that no schedule changes what is sampled."""

import random
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastragen.engines.native import cache as prefix_cache
from fastragen.engines.native import lanes, sharing_runner
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.native.states import state_capacity
from fastragen.engines.protocol import Conversation, finish_reason
from fastragen.model.hf.probe import decoder_for
from tests.support.families import make_model
from tests.support.generation import (
    PROMPT,
    assert_logprobs_are_the_models,
    completions_of,
    generate,
    launching_ahead,
    request,
)
from tests.support.tiers import exhaustive_case, slow_case


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(prefix_cache, "_FIRST_CAPACITY", 8)
    monkeypatch.setattr(lanes, "_FIRST_SHAPE", (1, 2))


def computed_for(engine, prompt, conversation):
    before = engine.tokens_computed
    generate(engine, [request(prompt, max_tokens=1, conversation=conversation)])
    return engine.tokens_computed - before


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5_text"])
def test_a_waiting_episode_keeps_its_path_while_ended_ones_make_room(model_type):
    engine, rng = NativeEngine(decoder_for(make_model(model_type)), 1000), random.Random(0)
    waiting = Conversation()
    with engine.awake():
        computed_for(engine, PROMPT * 2, waiting)
        for _ in range(20):
            computed_for(engine, rng.choices(range(384), k=40), Conversation(is_over=True))
        assert computed_for(engine, [*PROMPT * 2, 7], waiting) == 1
    assert engine._passes.cache.allocated <= 1.5 * 80
    assert engine._passes.cache.states.allocated <= state_capacity(2)


def test_at_its_limit_the_cache_evicts_ended_episodes_and_then_the_least_recently_used():
    engine = NativeEngine(decoder_for(make_model("qwen2")), 1000, cache_limit=130)
    conversations = [Conversation() for _ in range(6)]

    def computed(number):
        return computed_for(engine, [number] * 30, conversations[number])

    with engine.awake():
        assert [computed(number) for number in (0, 1, 2, 3, 0)] == [30, 30, 30, 30, 1]
        conversations[3].is_over = True
        assert [computed(number) for number in (4, 5, 0, 2, 4, 1)] == [30, 30, 1, 1, 1, 30]
    assert engine._passes.cache.allocated == 130


def test_more_sequences_than_the_limit_holds_take_turns():
    model = make_model("qwen2")
    engine = NativeEngine(decoder_for(model), 1000, cache_limit=100)
    requests = [request([seed] * 10, seed, 40) for seed in range(4)]
    assert_logprobs_are_the_models(model, requests, completions_of(engine, requests))
    assert engine._passes.cache.allocated == 100


@cache
def model_and_plain_engine(model_type):
    model = make_model(model_type)
    return model, NativeEngine(decoder_for(model), 1000)


@pytest.mark.parametrize(
    ("model_type", "examples"),
    [("qwen2", 6), slow_case("gemma2", 30), slow_case("qwen3_5_text", 12), exhaustive_case("gpt_oss", 100)],
)
def test_no_schedule_changes_a_reply_or_loses_a_slot(model_type, examples, monkeypatch):
    monkeypatch.setattr(sharing_runner, "_LONGEST_WAIT", 3)
    monkeypatch.setattr(sharing_runner, "_HEADROOM", 1)

    @settings(max_examples=examples)
    @given(st.integers(0, 10**6))
    def check(seed):
        check_a_random_schedule(model_type, seed)

    check()


def check_a_random_schedule(model_type, seed):
    """Replies at a low temperature repeat themselves and each other, so that lanes part and drafts are often right."""
    rng = random.Random(seed)
    model, plain = model_and_plain_engine(model_type)
    options = {"drafts": rng.choice([0, 1, 4, "auto"]), "cache_limit": rng.choice([20, 90, 10**6])}
    engine = NativeEngine(decoder_for(model), rng.choice([7, 1000]), **options)
    engine = launching_ahead(engine) if rng.random() < 0.5 else engine

    def new_request(prompt, conversation):
        stop, temperature = rng.randint(1, 20), rng.choice([0, 0.02, 0.02, 1])
        limits = rng.randint(1, 12), temperature, rng.sample(range(384), 10), lambda tokens: len(tokens) == stop
        return request(prompt, rng.randrange(3), *limits, conversation)

    prompts = [(PROMPT * 2)[: rng.choice([1, 20, 40])] + [5] * rng.randint(0, 2) for _ in range(3)]
    waiting = [new_request(rng.choice(prompts), Conversation(rng.randrange(2))) for _ in range(rng.randint(1, 8))]
    requests, done = [], {}
    with engine.awake():
        while waiting or len(done) < len(requests):
            while waiting and rng.random() < 0.8:
                requests.append(waiting.pop())
                engine.submit(len(requests) - 1, requests[-1])
            for key, completion in engine.step():
                done[key], item = completion, requests[key]
                item.conversation.is_over = rng.random() < 0.6
                if not item.conversation.is_over:
                    waiting.append(
                        new_request(item.prompt + completion.tokens[: rng.choice([2, 99])], item.conversation)
                    )
        pool = engine._passes.cache
        nodes = [pool.root]
        for node in nodes:
            nodes += node.children.values()
        slots = [*pool._free[: pool._free_count], *(slot for node in nodes for slot in node.slots)]
        assert sorted(slots) == list(range(pool.capacity))

    for key, item in enumerate(requests):
        item.conversation.is_over = False
        (alone,) = completions_of(plain, [item])
        assert (done[key].tokens, done[key].reason) == (alone.tokens, finish_reason(item, alone.tokens))
        assert done[key].logprobs == pytest.approx(alone.logprobs, abs=1e-3)
        if item.sampling.temperature == 1:
            assert_logprobs_are_the_models(model, [item], [done[key]])
