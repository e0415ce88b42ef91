"""Sample from an engine, and check its log-probs against the model."""

import torch

from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.protocol import Request, Sampling
from fastragen.model.hf.probe import decoder_for
from tests.support.helpers import assert_near
from tests.support.reference import sequence_logprobs
from tests.support.synthetic import random_model

PROMPT = list(range(10, 30))


def request(prompt, seed=0, max_tokens=8, temperature=0.7, ends=(), is_complete=lambda _: False):
    return Request(prompt, max_tokens, Sampling(temperature), seed, frozenset(ends), is_complete)


def generate(engine, requests):
    for key, item in enumerate(requests):
        engine.submit(key, item)
    done = {}
    while len(done) < len(requests):
        done |= engine.step()
    return [done[key] for key in range(len(requests))]


def assert_logprobs_are_the_models(model, requests, completions):
    for item, completion in zip(requests, completions, strict=True):
        tokens = item.prompt + completion.tokens
        expected, _ = sequence_logprobs(model, tokens, range(len(item.prompt), len(tokens)), item.sampling.temperature)
        assert_near(torch.tensor(completion.logprobs), expected, 1e-4)


def check_that_nothing_cached_survives_a_change_of_weights():
    model = random_model()
    engine = NativeEngine(decoder_for(model), 1000)
    for seed in range(2):
        model.load_state_dict(random_model(seed=seed).state_dict())
        with engine.awake():
            completions = generate(engine, [request(PROMPT)])
        assert_logprobs_are_the_models(model, [request(PROMPT)], completions)
