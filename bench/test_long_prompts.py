"""Prompts that are longer than the token budget: `pytest bench/test_long_prompts.py`."""

import random
import subprocess
from collections import defaultdict
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from bench import steps
from bench.conftest import DEVICE, timed
from bench.long_prompts import plain_update, replies_behind, shared_update
from bench.steps import Workload
from fastragen import cross_score
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from fastragen_kernels.tree.forest import Target, forest_of
from fastragen_kernels.tree.pieces import backward_rounds, cut
from tests.support.memory import workspace, workspace_with_arrays
from tests.support.synthetic import BYTE_WORDS, random_model, save_model

BUDGET = 1024
TINY_SHAPE = {
    "hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "vocab_size": 2048, "initializer_range": 0.02,
    "max_position_embeddings": 33000,
}  # fmt: skip
needs_trl = pytest.mark.skipif(find_spec("trl") is None, reason="TRL is not installed; run `make bench`")


def test_update(note):
    """The plain ways are timed on 2 of the 16 sequences, which are all as long."""
    model = AutoModelForCausalLM.from_pretrained(steps.MODEL, dtype=torch.float32).to(DEVICE)
    targets = replies_behind(4000, model.config.vocab_size)
    decoder = decoder_for(model)
    scorer = Scorer(decoder, BUDGET)
    warm_up = replies_behind(200, model.config.vocab_size, replies=1)
    plain_update(model, warm_up)
    shared_update(Scorer(decoder, BUDGET), warm_up)
    sample, expected = timed(lambda: plain_update(model, targets[:2]))
    ours, logprobs = timed(lambda: shared_update(scorer, targets))
    own_sample, _ = timed(lambda: [shared_update(Scorer(decoder, 4100), [target]) for target in targets[:2]])
    note(
        f"update, 16 replies of 100 behind 4,000, {DEVICE}: fastragen {ours:.1f} s, {dict(scorer.costs.take())}. "
        f"A sequence at a time: transformers {8 * sample:.0f} s, {8 * sample / ours:.1f}×; "
        f"fastragen {8 * own_sample:.0f} s, {8 * own_sample / ours:.1f}×"
    )
    torch.testing.assert_close(logprobs[:200], expected, rtol=1e-4, atol=1e-4)


@needs_trl
@pytest.mark.slow
def test_whole_step(note):
    """TRL is credited with the faster of its two ways to generate. Its update is the same after either."""
    workload = Workload(prompts=1, prompt_words=3967, new_tokens=100, group_size=16)
    ours = steps.measure("fastragen", workload)
    peer = steps.measure("TRL", workload, micro_batch=1)
    generation = peer["time/generation"]
    limit = generation + 60  # with time to load
    try:
        batching = steps.measure("TRL", workload, limit, micro_batch=1, continuous_batching=True, updates=False)
        generation = min(generation, batching["time/generation"])
        other_way = steps.describe(batching)
    except subprocess.TimeoutExpired:
        other_way = f"stopped after {limit:.0f} s"
    note(
        f"whole step, 16 replies of 100 behind 4,000, {DEVICE}\n  fastragen: {steps.describe(ours)}\n"
        f"  TRL: {steps.describe(peer)}\n  TRL's generation with continuous batching: {other_way}\n"
        f"  fastragen is {(generation + peer['time/update']) / ours['time/step']:.1f}× as fast"
    )
    assert peer["tokens/update_represented"] == ours["tokens/update_represented"]


def test_time_follows_the_operations(tmp_path, note):
    """Whole steps. The operations are those of one forward pass over the distinct tokens."""
    folder, rates = save_model(tmp_path / "model", random_model(**TINY_SHAPE)), defaultdict(list)
    for length in (1000, 2000, 4000, 8000, 16000, 32000):
        workload = Workload(1, length - 60, 100, group_size=16, model=folder, words=BYTE_WORDS)
        trainer = steps.make_trainer(workload, tmp_path / str(length))
        with trainer.record.open({}):
            rows = [trainer.step(step) for step in (1, 2, 3)]
            episodes = trainer.stepper.source.play(4, 0).episodes
        needed, line = steps.operations(episodes, trainer.plan.model_config), []
        for phase in ("update", "rollout", "step"):
            seconds = min(row[f"time/{phase}"] for row in rows)
            rates[phase].append(seconds / needed)
            line.append(f"{phase} {seconds:.2f} s, {1e12 * seconds / needed:.0f} ps each")
        note(f"a prompt of {episodes[0].turns[0].start}, {needed / 1e9:.1f} G multiply-adds: {'; '.join(line)}")
    note("  slowest over fastest: " + ", ".join(f"{name} {max(own) / min(own):.2f}" for name, own in rates.items()))


def test_memory_of_one_long_episode(note):
    """A fifth of its tokens are replies. The peak includes the trunk's keys and values, and their gradients."""
    model, rng = random_model(**TINY_SHAPE).to(DEVICE), random.Random(0)
    episode = [Target(rng.choices(range(2048), k=32000), [i for i in range(32000) if i % 500 >= 400])]
    shared_update(Scorer(decoder_for(model), BUDGET), replies_behind(10, 2048, 1))  # allocates the weights' gradients
    (in_pieces, ours), (at_once, single) = (
        workspace(lambda budget=budget: shared_update(Scorer(decoder_for(model), budget), episode), DEVICE)
        for budget in (BUDGET, 32000)
    )
    note(f"one episode of 32,000: {ours / 2**20:.0f} MiB, a single pass {single / 2**20:.0f} MiB, {ours / single:.2f}×")
    torch.testing.assert_close(in_pieces, at_once, rtol=1e-4, atol=0)
    assert ours <= 0.25 * single


def test_memory_of_the_matrix(note):
    model, rng = random_model(**TINY_SHAPE).to(DEVICE), random.Random(0)
    prefix = rng.choices(range(2048), k=16000)
    prompts = [prefix + rng.choices(range(2048), k=10) for _ in range(64)]
    reasonings = [rng.choices(range(2048), k=8) for _ in range(64)]
    _, peak = workspace_with_arrays(lambda: cross_score(model, prompts, reasonings, token_budget=BUDGET), DEVICE)
    config = model.config
    prefix_states = 16000 * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
    note(
        f"MI, 64 × 64 behind 16,000: {peak / 2**20:.0f} MiB of tensors and arrays, "
        f"{prefix_states / 2**20:.0f} of them the prefix"
    )
    assert peak < 3 * prefix_states


@needs_trl
@pytest.mark.parametrize("prompt_tokens", [300, 800, 900, 4000])
def test_tokens_beside_trls_tree_packer(prompt_tokens, note):
    targets = replies_behind(prompt_tokens, 49152)
    rounds = backward_rounds(cut(forest_of(targets), BUDGET), BUDGET)
    with_gradients = sum(len(piece) for _, piece in rounds)
    without = sum(len(fill) for fills, _ in rounds for fill in fills)
    rows = tree_rows(targets)
    note(
        f"16 replies of 100 behind {prompt_tokens}: fastragen computes {with_gradients} tokens with gradients and "
        f"{without} without; TRL {sum(len(row.tokens) for row in rows)} with gradients, and drops "
        f"{len(targets) - sum(len(row.samples) for row in rows)} samples"
    )
    assert sum(len(piece.scores.slots) for _, piece in rounds) == 16 * 100


def tree_rows(targets):
    """The rows that TRL's own planner makes for one rank."""
    from accelerate import PartialState
    from trl.trainer.async_grpo_trainer import TokenBudgetBatcher

    PartialState()  # its logger needs one
    # It gives out a row only when a sample does not fit, so a last one fills the whole budget.
    samples = [
        {
            "input_ids": np.array(target.tokens),
            "completion_mask": np.isin(np.arange(len(target.tokens)), target.scored),
            "group_id": 0,
        }
        for target in [*targets, Target([-1] * BUDGET, [])]
    ]
    return [row for (row,) in TokenBudgetBatcher(samples, 1, BUDGET, defaultdict(list))]
