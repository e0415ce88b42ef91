"""A tiny model of each architecture, and a comparison of shared-prefix scoring with plain scoring."""

import random

import torch

from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from fastragen_kernels.tree.forest import Target
from tests.support.helpers import assert_near, assert_same_gradients, take_gradients
from tests.support.reference import sequence_logprobs

MAIN_MODELS = ["llama", "qwen2", "qwen3", "gemma2", "gpt2"]


def make_forest():
    """Two trees that branch at several depths, with a repeat, a prefix of another, and one with nothing scored."""
    rng = random.Random(0)

    def draw(count):
        return rng.choices(range(384), k=count)

    sequences = []
    for prompt in (draw(11), draw(17)):
        turn = prompt + draw(5)
        sequences += [prompt + draw(1), prompt + draw(7), turn + draw(4), turn + draw(4), turn + draw(9), turn]
    sequences += [sequences[2], draw(2)]
    rng.shuffle(sequences)
    targets = [
        Target(tokens, [i for i in range(1, len(tokens)) if i % 3 or i == len(tokens) - 1]) for tokens in sequences
    ]
    return [*targets[:3], Target(draw(5), []), *targets[3:]]


def check_against_plain_scoring(model, budgets, backend="auto", scored_by=None):
    """`scored_by` is a changed copy of the model, to run in its place."""
    targets = make_forest()
    parts = [sequence_logprobs(model, target.tokens, target.scored, 0.8) for target in targets]
    expected = torch.stack([torch.cat(column) for column in zip(*parts, strict=True)])
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    expected_gradients = take_gradients(model)
    model = scored_by or model
    for budget in budgets:
        scorer = Scorer(decoder_for(model), budget, temperature=0.8, backend=backend)
        actual = torch.full_like(expected, torch.nan)
        for slots, results in scorer.sweep(targets, lambda inputs: inputs.logprobs_and_entropy()):
            torch.stack(results).backward(upstream[:, slots])
            actual[:, slots] = torch.stack(results).detach()
        assert_near(actual, expected, 1e-5)
        assert_near(scorer.logprobs(targets), expected[0], 1e-5)
        assert_same_gradients(take_gradients(model), expected_gradients, 1e-4)
