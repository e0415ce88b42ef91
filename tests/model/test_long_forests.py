"""Forests and single sequences that are larger than the token budget: the same results, in bounded memory."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from fastragen import cross_score
from fastragen.model.hf.probe import decoder_for
from fastragen.model.ranks import prices_of
from fastragen.model.scoring import Recomputation, Scorer
from fastragen_kernels.tree.forest import Target
from tests.support.families import RECURRENT, make_model
from tests.support.forests import distinct_tokens, sequences
from tests.support.helpers import assert_same_gradients, take_gradients
from tests.support.memory import workspace, workspace_with_arrays
from tests.support.reference import sequence_logprobs
from tests.support.synthetic import random_model
from tests.support.tiers import tiered


def backward(scorer, targets, weights=None):
    """Run a weighted sum of log-probs and entropy backward, and return it."""
    total = 0.0
    for slots, results in scorer.sweep(targets, lambda inputs: inputs.logprobs_and_entropy()):
        loss = (torch.stack(results) * (1 if weights is None else weights[:, slots])).sum()
        loss.backward()
        total += loss.item()
    return total


def record_passes(model):
    """A list that gets each pass's tokens, and whether it has gradients."""
    passes = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: passes.append((inputs[0].numel(), torch.is_grad_enabled()))
    )
    return passes


# Plain; with a window; with a soft cap; with keys that layers share; with sinks; and with states.
@pytest.mark.parametrize(
    "model_type",
    tiered(
        ["llama", "qwen2", "gemma2", "gemma4_text", "gpt_oss", *RECURRENT],
        quick=["qwen2"],
        slow=["gemma4_text", "gpt_oss", "qwen3_5_text"],
    ),
)
@settings(max_examples=25)
@given(
    token_sequences=sequences(),
    budget=st.sampled_from([2, 3, 5, 8, 13, 30, 1000]),
    recomputes=st.booleans(),
    seed=st.integers(0, 99),
)
def test_the_loss_and_gradients_are_those_of_one_sequence_at_a_time(
    model_type, token_sequences, budget, recomputes, seed
):
    model, rng = make_model(model_type), random.Random(seed)
    targets = [
        Target(tokens, sorted(rng.sample(range(1, len(tokens)), rng.randint(1, min(4, len(tokens) - 1)))))
        for tokens in token_sequences
    ]
    plain = torch.cat([torch.stack(sequence_logprobs(model, t.tokens, t.scored)) for t in targets], 1)
    weights = torch.rand_like(plain) * torch.tensor([[1.0], [-0.1]])
    (expected := (plain * weights).sum()).backward()
    expected_gradients = take_gradients(model)

    passes = record_passes(model)
    scorer = Scorer(decoder_for(model), budget, recomputation=Recomputation(model, lambda _: recomputes))
    assert backward(scorer, targets, weights) == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(take_gradients(model), expected_gradients, 1e-4)
    distinct = distinct_tokens(targets)
    assert max(tokens for tokens, _ in passes) <= budget
    assert sum(tokens for tokens, has_gradients in passes if has_gradients) == distinct
    assert sum(tokens for tokens, has_gradients in passes if not has_gradients) < distinct
    assert distinct > budget or passes == [(distinct, True)]


def test_replies_behind_a_long_prompt_share_it():
    model = random_model()
    passes = record_passes(model)
    backward(Scorer(decoder_for(model), 64), [Target([5] * 420 + [own] * 11, range(420, 431)) for own in range(10, 26)])
    assert sum(tokens for tokens, has_gradients in passes if has_gradients) == 420 + 16 * 10
    assert sum(tokens for tokens, has_gradients in passes if not has_gradients) == 420


@pytest.mark.slow
def test_within_one_sequence_only_keys_values_and_their_gradients_grow():
    model = random_model(max_position_embeddings=4096)
    scorer = Scorer(decoder_for(model), 256)

    def peak(length):
        return workspace(lambda: backward(scorer, [Target([7] * (length + 1), range(1, length + 1))]))[1]

    peak(256)  # allocates the weights' gradients
    config = model.config
    one_layer = 2 * config.num_key_value_heads * config.head_dim * 4
    # Beside the states and their gradients, one layer's new gradients are held until they are added.
    assert (peak(3072) - peak(1024)) / 2048 <= (2 * config.num_hidden_layers + 1) * one_layer


@pytest.mark.slow
def test_the_matrix_takes_no_memory_for_each_cells_copy_of_the_prefix():
    model = random_model(max_position_embeddings=4096)

    def peak(side):
        prompts = [[7] * 2000 + [10 + column] for column in range(side)]
        reasonings = [[row] * 9 for row in range(side)]
        return workspace_with_arrays(lambda: cross_score(model, prompts, reasonings, token_budget=256))[1]

    peak(2)  # what is imported or cached on first use does not count
    assert peak(24) < 1.5 * peak(6)


def test_a_tokens_price_is_its_multiply_adds():
    """Against PyTorch's count for transformers' own pass, whose eager attention scores every pair, seen or not."""
    model = random_model("llama")
    prices = prices_of(decoder_for(model))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 200, dtype=torch.long))
    priced = 200 * (prices.of_tokens_at(np.array([200]))[0] + prices.score)
    assert priced == pytest.approx(counter.get_total_flops() / 2, rel=0.01)  # a norm's weights are no matmul
    windowed = prices_of(decoder_for(random_model("mistral", sliding_window=50)))
    assert windowed.of_tokens_at(np.array([20, 200])).tolist() == prices.of_tokens_at(np.array([20, 50])).tolist()
