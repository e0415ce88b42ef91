"""Sample from an engine, and check its log-probs against the model."""

from types import SimpleNamespace

import numpy as np
import torch

from fastragen.engines.native.decoding import Rows, TorchLayout
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.native.sampling import draw_tokens
from fastragen.engines.protocol import Conversation, Request, Sampling
from fastragen.model.decoder import Inputs
from fastragen.model.hf.probe import decoder_for
from fastragen_kernels.decoding.runs import Batch
from tests.support.helpers import assert_near
from tests.support.reference import sequence_logprobs
from tests.support.synthetic import random_model

PROMPT = list(range(10, 30))


def request(prompt, seed=0, max_tokens=8, temperature=0.7, ends=(), is_complete=lambda _: False, conversation=None):
    conversation = conversation or Conversation()
    return Request(prompt, max_tokens, Sampling(temperature), seed, frozenset(ends), is_complete, conversation)


def completions_of(engine, requests):
    with engine.awake():
        return generate(engine, requests)


def launching_ahead(engine):
    """Give an engine on the CPU the schedule that it has under CUDA graphs, without Triton's slow interpreter."""
    passes = engine._passes

    def run(decoding, draws, earlier):
        rows = Rows(*torch.from_numpy(decoding.rows))
        tokens = rows.tokens if earlier is None else earlier[rows.tokens, 0].long()
        starts, lengths, overlaps, queries = decoding.batch
        (kept,) = queries.nonzero()
        overlaps = np.minimum.reduceat(overlaps[: kept[-1] + 1], np.r_[0, kept[:-1] + 1])
        batch = Batch(starts[kept], lengths[kept], overlaps, queries[kept])
        layout = TorchLayout(passes.cache, rows, passes.lanes.table, batch)
        hidden = passes.decoder.hidden_states(Inputs(tokens, rows.positions), layout)
        return hidden if draws is None else draw_tokens(passes.decoder.logits(hidden), draws, has_kernel=False)

    passes.graphs = SimpleNamespace(run=run, forget=bool, check_weights=bool)
    engine._runner._launches_ahead = True
    return engine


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
