import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from fastragen.engines.native import states as state_cache
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.native.sampling import sample
from fastragen.engines.protocol import Sampling
from fastragen.engines.restriction import _nucleus, _nucleus_by_sorting
from fastragen.errors import RunError
from fastragen.model.decoder import Decoder
from fastragen.model.hf.probe import abilities_of, decoder_for
from tests.support.families import LONGROPE, RECURRENT, TODAYS, UNSHARED, make_model
from tests.support.forests import sequences
from tests.support.generation import (
    PROMPT,
    assert_logprobs_are_the_models,
    check_that_nothing_cached_survives_a_change_of_weights,
    completions_of,
    generate,
    launching_ahead,
    request,
)
from tests.support.scoring import MAIN_MODELS
from tests.support.synthetic import random_model


@pytest.mark.parametrize("model_type", [*MAIN_MODELS, "granite", *TODAYS, *UNSHARED])
def test_logprobs_are_the_models_over_several_turns(model_type):
    model = make_model(model_type)
    engine, turns = NativeEngine(decoder_for(model), token_budget=16), []
    prompts = [PROMPT, PROMPT, PROMPT[:7], [*PROMPT[:12], 3, 4], [5]]
    with engine.awake():
        for _ in range(2):
            requests = [request(prompt, seed, 3 + seed, 0.7 + seed % 2) for seed, prompt in enumerate(prompts)]
            turns.append((requests, generate(engine, requests)))
            prompts = [[*prompt, *done.tokens, 7, 8] for prompt, done in zip(prompts, turns[-1][1], strict=True)]
    for requests, completions in turns:
        assert_logprobs_are_the_models(model, requests, completions)


def test_greedy_decoding_matches_transformers():
    model = make_model("llama")
    engine = NativeEngine(decoder_for(model), 64)
    with engine.awake():
        (completion,) = generate(engine, [request(PROMPT, temperature=0, ends=[2])])
    assert PROMPT + completion.tokens == model.generate(torch.tensor([PROMPT]), max_new_tokens=8)[0].tolist()


@pytest.mark.parametrize("model_type", ["qwen2", *RECURRENT])
def test_a_groups_prompt_runs_once_in_one_batch_and_the_cache_lasts_across_turns(model_type):
    model, passes = make_model(model_type), []
    model.get_input_embeddings().register_forward_hook(lambda _, tokens, __: passes.append(tokens[0].numel()))
    engine = NativeEngine(decoder_for(model), 1000)
    with engine.awake():
        first = generate(engine, [request(PROMPT, seed, 3, temperature=5) for seed in range(4)])
        assert passes == [20, 4, 4]
        generate(engine, [request([*PROMPT, *done.tokens, 7, 8], max_tokens=1) for done in first])
        assert passes[3:] == [4 * 3]


def test_a_request_does_not_depend_on_its_batch():
    engine = NativeEngine(decoder_for(random_model()), 1000)
    requests = [request(PROMPT[: 5 + seed], seed) for seed in range(6)]
    with engine.awake():
        together = generate(engine, requests)
    with engine.awake():
        assert generate(engine, requests[3:4])[0].tokens == together[3].tokens


def test_reasons_to_stop():
    engine = NativeEngine(decoder_for(random_model()), 1000)
    with engine.awake():
        (free,) = generate(engine, [request(PROMPT)])
        ended, complete = generate(
            engine, [request(PROMPT, ends=[999, free.tokens[2]]), request(PROMPT, is_complete=lambda t: len(t) == 4)]
        )
    assert (len(free.tokens), free.reason) == (8, "length")
    assert (ended.tokens, ended.reason) == (free.tokens[:3], "end_token")
    assert (complete.tokens, complete.reason) == (free.tokens[:4], "complete")


@pytest.mark.parametrize("sampling", [Sampling(0.6), Sampling(1.0, top_p=0.7), Sampling(2.0, top_p=0.9, top_k=4)])
def test_sampling_follows_the_distribution(sampling):
    logits = torch.tensor([[-torch.inf, 0.3, 2.0, -1.0, 1.2, 0.0, 1.9, -torch.inf]])
    warped = TopKLogitsWarper(sampling.top_k or 8)(None, logits / sampling.temperature)
    expected = TopPLogitsWarper(sampling.top_p)(None, warped).softmax(1)[0]
    uniforms = torch.linspace(0, 1 - 2**-53, 5000, dtype=torch.float64)
    tokens, logprobs = sample(logits, torch.zeros(5000, dtype=torch.long), uniforms, sampling)
    torch.testing.assert_close(tokens.bincount(minlength=8) / 5000, expected, atol=5e-4, rtol=0)
    torch.testing.assert_close(logprobs, expected[tokens].log())
    assert logprobs.isfinite().all()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.0), Sampling(0.5, top_p=0.9, top_k=3)], ids=str)
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_diverged_logits_stop_the_run(sampling, broken):
    engine = NativeEngine(decoder_for(random_model()), 1000)
    logits = engine.decoder.logits
    engine.decoder.logits = lambda hidden: logits(hidden).index_fill(1, torch.tensor([200]), broken)
    with pytest.raises(RunError, match="not finite"), engine.awake():
        generate(engine, [replace(request(PROMPT), sampling=sampling)])


@pytest.mark.parametrize("nucleus", [_nucleus, _nucleus_by_sorting])
@pytest.mark.parametrize("top_p", [0.3, 0.95])
def test_the_nucleus_is_that_of_a_full_sort_however_flat_a_row_is(top_p, nucleus):
    torch.manual_seed(0)
    logits = torch.randn(4, 5000, dtype=torch.float64) * torch.tensor([0.1, 1, 3, 9])[:, None]
    expected = TopPLogitsWarper(top_p)(None, logits).isfinite()
    assert torch.equal(nucleus(logits.softmax(1), top_p), expected)
    assert expected.sum(1).min() < 64 < expected.sum(1).max()


def test_nothing_cached_survives_a_change_of_weights():
    check_that_nothing_cached_survives_a_change_of_weights()


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5_text"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_long_prompt_is_prefilled_once_in_chunks(backend, model_type):
    model, passes = make_model(model_type), []
    prompt = random.Random(0).choices(range(384), k=70)
    requests = [request(prompt + [own] * own, own, max_tokens=2) for own in (3, 4, 5)]
    engine = NativeEngine(decoder_for(model), 32, backend=backend)
    embeddings = model.get_input_embeddings()
    with engine.awake(), embeddings.register_forward_hook(lambda _, tokens, __: passes.append(tokens[0].numel())):
        completions = generate(engine, requests)
    assert passes == [32, 32, 6 + 3 + 4 + 5, 3]
    assert_logprobs_are_the_models(model, requests, completions)


def test_prompts_that_begin_alike_take_room_for_that_once():
    model = make_model("qwen2")
    schema = random.Random(0).choices(range(384), k=1500)
    engine = NativeEngine(decoder_for(model), 1024)
    with engine.awake():
        generate(engine, [request([*schema, 5 + own, 7], own, max_tokens=2) for own in range(32)])
        assert engine.tokens_computed <= engine._runner.cache.allocated <= 2 * engine.tokens_computed


@pytest.mark.slow
@settings(max_examples=20)
@given(prompts=sequences(), budget=st.sampled_from([2, 5, 13, 1000]), seed=st.integers(0, 99))
def test_recurrent_states_are_right_whenever_requests_arrive_and_however_few_are_kept(prompts, budget, seed):
    model, rng = make_model("qwen3_5_text"), random.Random(seed)
    engine = NativeEngine(decoder_for(model), budget)
    waiting = [request(prompt, max_tokens=rng.randint(1, 3), seed=rng.randint(0, 1)) for prompt in prompts]
    requests, done = [], {}
    with pytest.MonkeyPatch.context() as patch, engine.awake():
        patch.setattr(state_cache, "state_capacity", lambda _: [0, 50][seed % 2])
        while waiting or len(done) < len(requests):
            while waiting and rng.random() < 0.6:
                requests.append(waiting.pop())
                engine.submit(len(requests) - 1, requests[-1])
            for key, completion in engine.step():
                done[key] = completion
                if rng.random() < 0.4:
                    waiting.append(request([*requests[key].prompt, *completion.tokens, 7], max_tokens=2))
    assert_logprobs_are_the_models(model, requests, [done[key] for key in range(len(requests))])


def test_a_recurrent_model_goes_on_from_where_a_prompt_leaves_the_earlier_ones():
    engine = NativeEngine(decoder_for(make_model("qwen3_5_text")), 1000)
    system = random.Random(0).choices(range(384), k=100)

    def computed(prompt):
        before = engine.tokens_computed
        generate(engine, [request(prompt, max_tokens=1)])
        return engine.tokens_computed - before

    with engine.awake():
        # The first to leave the system prompt leaves a state there.
        assert [computed(system + [own] * 30) for own in (1, 2, 3)] == [130, 130, 30]
        # A template that drops an opened reasoning of 2 tokens from its history.
        assert computed(system + [3] * 28 + [4] * 10) == 6 + 10


@pytest.mark.parametrize("model_type", ["bloom", "mamba"])
def test_a_model_that_cannot_share_decodes_in_batches_from_a_cache(model_type):
    model, passes = make_model(model_type), []
    engine = NativeEngine(decoder_for(model), 1000)
    model.get_input_embeddings().register_forward_hook(lambda _, tokens, __: passes.append(tuple(tokens[0].shape)))
    with engine.awake():
        generate(engine, [request(PROMPT[: 20 - seed // 3], seed, 2 + seed % 3) for seed in range(6)])
    assert passes == [(2, 20), (6, 1), (4, 1), (2, 1)]
    assert engine.tokens_computed == 40 + 6 + 4 + 2


@pytest.mark.parametrize("cache", ["prompts of equal length", "single prompts", None])
def test_a_model_whose_cache_fails_the_probe_still_samples_right(cache):
    model = make_model("bloom")
    engine = NativeEngine(Decoder(model, replace(abilities_of(model), cache=cache)), 50)
    requests = [request(PROMPT[: 20 - seed // 2], seed, 2 + seed % 3) for seed in range(6)]
    with engine.awake():
        completions = generate(engine, requests)
    assert_logprobs_are_the_models(model, requests, completions)


def test_a_sequence_that_outgrows_longropes_short_angles_is_computed_anew():
    model = make_model("phi3", **LONGROPE)
    engine = NativeEngine(decoder_for(model), 1000)
    prompts = [PROMPT[:7], PROMPT[:5], PROMPT]
    with engine.awake():
        completions = generate(engine, [request(prompt, temperature=1.0) for prompt in prompts])
    for prompt, completion in zip(prompts, completions, strict=True):
        for count, (token, logprob) in enumerate(zip(completion.tokens, completion.logprobs, strict=True)):
            logits = model(torch.tensor([prompt + completion.tokens[:count]])).logits[0, -1]
            assert logprob == pytest.approx(logits.log_softmax(0)[token].item(), rel=1e-4)


@pytest.mark.parametrize(("drafts", "is_ahead"), [(0, True), (3, True), (3, False)])
@pytest.mark.parametrize("steps", [1, 4])
def test_a_reply_that_is_broken_off_goes_on_as_it_would_have(drafts, is_ahead, steps):
    model = random_model()
    engine = NativeEngine(decoder_for(model), 1000, drafts=drafts)
    engine = launching_ahead(engine) if is_ahead else engine
    requests = [request(PROMPT * 2, seed // 2, max_tokens=24, temperature=0.2) for seed in range(4)]
    expected = completions_of(engine, requests)
    with engine.awake():
        for key, item in enumerate(requests[:3]):
            engine.submit(key, item)
        for _ in range(steps):
            engine.step()
        begun = engine.unfinished()
    assert all(len(own.tokens) >= steps - 1 for own in begun.values())
    resumed = [replace(item, begun=begun.get(key, item.begun)) for key, item in enumerate(requests)]
    completions = completions_of(engine, resumed)
    assert [own.tokens for own in completions] == [own.tokens for own in expected]
    assert_logprobs_are_the_models(model, requests, completions)
