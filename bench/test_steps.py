"""Whole steps beside TRL's, the update and MI beside plain PyTorch, and how cost grows with the batch."""

import math
import random
from importlib.util import find_spec

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from bench import steps
from bench.conftest import DEVICE, timed
from bench.steps import Workload
from fastragen import cross_score
from fastragen.config.schema import Config
from fastragen.episode import Episode, Turn
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from fastragen.update import learner
from fastragen.update.learner import Learner
from fastragen.update.selection import Selection
from tests.support.memory import workspace
from tests.support.reference import cell_by_cell
from tests.support.synthetic import BYTE_WORDS, random_model, save_model

WORKLOADS = {
    "2 prompts of 305 × 8 × 48, filter off": Workload(2, 272, 48, steps=2),
    "8 prompts of 305 × 8 × 48, 3 kept": Workload(8, 272, 48, kept=3),
    "2 prompts of 38 × 8 × 256, filter off": Workload(2, 4, 256),
}
FIRST_PROMPT, OBSERVATION, REPLY = 395, 165, 60  # tokens, as in the paper's Sokoban


@pytest.mark.parametrize("name", WORKLOADS)
def test_whole_step(name, note, pytestconfig):
    if find_spec("trl") is None:
        pytest.skip("TRL is not installed; run `make bench`")
    ours = steps.measure("fastragen", WORKLOADS[name])
    note(f"whole step, {name}, {DEVICE}\n  fastragen: {steps.describe(ours)}")
    for part in ("rollout", "update"):
        note(f"    {part}: {ours[f'tokens/{part}_computed']} tokens computed for {ours[f'tokens/{part}_represented']}")
    for size in pytestconfig.getoption("--trl-micro-batches"):
        peer = steps.measure("TRL", WORKLOADS[name], micro_batch=size)
        note(
            f"  TRL, micro-batches of {size}: {steps.describe(peer)}\n"
            f"    fastragen is {peer['time/step'] / ours['time/step']:.2f}× as fast, "
            f"in {ours['GiB'] / peer['GiB']:.2f}× the memory"
        )
        assert WORKLOADS[name].kept or peer["tokens/update_represented"] == ours["tokens/update_represented"]


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(steps.MODEL, dtype=torch.float32).to(DEVICE)


def sokoban_like(count, rng):
    """One group. After their first prompt, the episodes have nothing in common."""

    def draw(length):
        return rng.choices(range(100, 49152), k=length)

    first, episodes = draw(FIRST_PROMPT), []
    for member in range(count):
        episodes.append(episode := Episode(0, 0, list(first)))
        for turn in range(5):
            episode.tokens += draw(OBSERVATION + rng.randint(-5, 5)) * bool(turn)
            start = len(episode.tokens)
            episode.append_sampled(draw(REPLY), [0.0] * REPLY)
            episode.turns.append(Turn(start, start, len(episode.tokens), "", "", rewards=[member % 2]))
    return episodes


def padded_update(model, episodes, optimizer, micro_batch=2):
    """GRPO as it is usually written. Returns the gradient's norm."""
    returns = torch.tensor([episode.total_reward for episode in episodes], device=DEVICE)
    advantages = ((returns - returns.mean()) / (returns.std() + 1e-6)).split(micro_batch)
    batches = []
    for start in range(0, len(episodes), micro_batch):
        own = episodes[start : start + micro_batch]
        tokens = pad_sequence([torch.tensor(episode.tokens) for episode in own], True).to(DEVICE)
        sampled = torch.tensor([episode.sampled for episode in own], device=DEVICE)
        batches.append((tokens, sampled))

    def scores(tokens, sampled):  # padding is on the right, where causal attention needs no mask
        logits = model(tokens, use_cache=False).logits[torch.arange(len(tokens))[:, None], sampled - 1]
        logprobs = logits.log_softmax(2)
        return logprobs.gather(2, tokens.gather(1, sampled)[..., None])[..., 0], logprobs

    with torch.no_grad():
        olds = [scores(*batch)[0] for batch in batches]
    for batch, old, advantage in zip(batches, olds, advantages, strict=True):
        new, logprobs = scores(*batch)
        ratio, entropy = (new - old).exp(), -(logprobs.exp() * logprobs).sum(2)
        surrogate = torch.min(ratio * advantage[:, None], ratio.clamp(0.8, 1.28) * advantage[:, None])
        ((-surrogate - 0.001 * entropy).mean(1).sum() / len(episodes)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    optimizer.step()
    optimizer.zero_grad()
    return norm


def test_update(model, note):
    """At a learning rate of 0, so that both see the same weights."""
    episodes, config = (
        sokoban_like(8, random.Random(0)),
        Config(model={"name": "-"}, env={"name": "-"}, train={"lr": 0}),
    )
    plain, norm = timed(lambda: padded_update(model, episodes, torch.optim.AdamW(model.parameters(), 0, fused=True)))
    scorer = Scorer(decoder_for(model), token_budget=4096)
    selection = Selection(episodes, [1.0] * 8, 1.0, {})
    ours, metrics = timed(lambda: Learner(scorer, None, None, config).update(selection, 1, episodes, max_gap=math.inf))
    tokens = scorer.costs.take()
    note(
        f"update, 8 episodes of 5 turns, {DEVICE}: padded {plain:.1f} s, fastragen {ours:.1f} s, {plain / ours:.2f}×; "
        f"{tokens['computed']} tokens computed for {tokens['represented']}"
    )
    assert metrics["train/grad_norm"] == pytest.approx(norm, rel=1e-3)


def test_mutual_information(model, note):
    """The plain way is timed on 3 of the 64 rows, whose mean length is that of all."""
    rng = random.Random(0)
    episodes = [sokoban_like(1, rng)[0] for _ in range(4)]
    prompts = [
        episode.tokens[: episode.turns[turn].start] for episode, turn in zip(episodes, (0, 1, 3, 4), strict=True)
    ]
    reasonings = [
        rng.choices(range(100, 49152), k=REPLY + (-8, 0, 8, rng.randint(-8, 8))[min(row, 3)]) for row in range(64)
    ]
    cell_by_cell(model, prompts[:1], reasonings[:1])
    sample, expected = timed(lambda: cell_by_cell(model, prompts, reasonings[:3]))
    ours, scores = timed(lambda: cross_score(model, prompts, reasonings))
    plain = sample * 64 / 3
    note(
        f"MI, 64 reasonings × prompts of {list(map(len, prompts))}, {DEVICE}: "
        f"a forward pass for each cell {plain:.0f} s "
        f"({sample:.1f} s for 12 cells), fastragen {ours:.1f} s, {plain / ours:.1f}×"
    )
    torch.testing.assert_close(scores[:3], expected, rtol=1e-4, atol=0)


def test_scaling(tmp_path, note):
    """Operations are those of the linear layers and of attention, for the tokens that must be computed."""
    shape = {
        "hidden_size": 128,
        "intermediate_size": 384,
        "head_dim": 32,
        "vocab_size": 2048,
        "initializer_range": 0.02,
    }
    folder, results = save_model(tmp_path / "model", random_model(**shape, max_position_embeddings=4096)), {}
    for name, prompts, turns in (("base", 4, 2), ("10× the episodes", 40, 2), ("10× the turns", 4, 20)):
        workload = Workload(prompts, 60, 16, turns=turns, turn_words=20, model=folder, words=BYTE_WORDS)
        trainer = steps.make_trainer(workload, tmp_path / name)
        with trainer.record.open({}):
            seconds = min(trainer.step(step)["time/step"] for step in (1, 2, 3))
            episodes = trainer.stepper.source.play(4, 0).episodes
        batch = trainer.learner.prepare(episodes)
        peak = workspace(lambda t=trainer, b=batch: t.learner.accumulate_gradients(b), DEVICE)[1]
        results[name] = seconds, steps.operations(episodes, trainer.plan.model_config), peak, len(episodes[0].tokens)
    for name, (seconds, needed, peak, length) in results.items():
        note(
            f"scaling, {name}: {seconds:.2f} s, {seconds / results['base'][0]:.1f}× the time for "
            f"{needed / results['base'][1]:.1f}× the operations; activations {peak / 2**20:.0f} MiB; "
            f"episodes of {length} tokens"
        )
    assert results["10× the episodes"][2] < 1.5 * results["base"][2]


def test_the_dominance_estimate(tmp_path, note, monkeypatch):
    """With a tiny model, whose passes hide the least. The time includes the logged terms, which are computed anyway."""
    folder = save_model(tmp_path / "model", random_model(hidden_size=128, intermediate_size=384, head_dim=32))
    trainer = steps.make_trainer(Workload(8, 20, 24, model=folder, words=BYTE_WORDS), tmp_path / "run")
    estimate, spent = learner.with_squared_norms, []

    def timing(*arguments):
        seconds, result = timed(lambda: estimate(*arguments))
        spent.append(seconds)
        return result

    with trainer.record.open({}):
        trainer.step(1)
        monkeypatch.setattr(learner, "with_squared_norms", timing)
        whole = sum(trainer.step(step)["time/update"] for step in range(2, 8))
    note(f"train/dominance takes {sum(spent) / whole:.1%} of a tiny model's update")
