"""A made-up grammar, and checks of replies that were drawn from sets, against transformers' own top-k and top-p."""

import random
from dataclasses import replace

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from fastragen.engines.protocol import Sampling
from fastragen.model.token_sets import masks_for, set_of
from tests.support.generation import PROMPT, request

VOCAB = 384
SAMPLINGS = [
    Sampling(0.7, is_trained_on=True),
    Sampling(0.7, 0.8, is_trained_on=True),
    Sampling(1.2, 0.9, 12, is_trained_on=True),
    Sampling(0.7, top_k=5),
]


def made_up_grammar(tokens):
    """Which tokens it allows depends on all before them. They are in turn any, one, a few and many."""
    if len(tokens) % 4 == 0:
        return None
    is_allowed = np.zeros(VOCAB, bool)
    is_allowed[random.Random(str(list(tokens))).sample(range(VOCAB), [1, 3, 200][len(tokens) % 4 - 1])] = True
    return set_of(np.packbits(is_allowed, bitorder="little").view(np.int32))


def as_booleans(token_set, vocab=VOCAB):
    if token_set is None:
        return torch.ones(vocab, dtype=torch.bool)
    mask = masks_for([token_set], vocab, torch.device("cpu")).numpy()
    return torch.from_numpy(np.unpackbits(mask.view(np.uint8), bitorder="little")[:vocab].astype(bool))


def mixed_requests(max_tokens=9):
    """Each way of sampling, with a grammar and without. Some share a prompt and a seed."""
    return [
        replace(request(PROMPT[: 20 - n % 2], n // 3, max_tokens - n % 3), sampling=sampling, allowed=allowed)
        for n, (sampling, allowed) in enumerate((s, a) for s in SAMPLINGS for a in (made_up_grammar, None))
    ]


def assert_drawn_from_its_sets(model, item, completion):
    sampling, start = item.sampling, len(item.prompt)
    with torch.no_grad():
        rows = model(torch.tensor([item.prompt + completion.tokens])).logits[0, start - 1 : -1]
    for number, (logits, token) in enumerate(zip(rows, completion.tokens, strict=True)):
        by_grammar = as_booleans(item.allowed(completion.tokens[:number]) if item.allowed else None)
        logits = (logits / sampling.temperature).masked_fill(~by_grammar, -torch.inf)[None]
        logits = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or VOCAB)(None, logits))[0]
        assert abs(completion.logprobs[number] - logits.log_softmax(0)[token]) < 1e-4
        expected = logits.isfinite() if sampling.is_trained_on else by_grammar
        assert torch.equal(as_booleans(completion.sets.get(number)), expected)
