"""Advantages and losses of the user's own, and the built-in ones that go through the same seams."""

import copy
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch

import fastragen
from fastragen.algo import losses
from fastragen.algo.gigpo import gigpo
from fastragen.config.schema import AlgorithmConfig
from fastragen.episode import Episode, Turn
from fastragen.errors import RunError, UserError
from tests.support.helpers import assert_same_gradients, take_gradients
from tests.support.own_functions import by_turn, whole_episode
from tests.support.reference import sequence_logprobs
from tests.support.training import make_trainer, spy


def run_and_spy(config):
    """Return the episodes of one step, its row, and the weights and gradients at each optimizer step."""
    trainer = make_trainer(config)
    seen = spy(trainer.learner.optimizer, trainer.parts.policy.decoder.model)
    episodes = []
    trainer.callback = lambda _, own: episodes.extend(own)
    return episodes, trainer.run()[-1], seen


def plain_scores(model, episode):
    parts = [sequence_logprobs(model, tokens, sampled, 1.0) for tokens, sampled in episode.sequences()]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def plain_gspo(logprobs, old, advantages, _entropy):
    """The paper's equations 5 and 7, for one advantage in an episode."""
    ratio = (logprobs - old).mean().exp()
    return -torch.minimum(ratio * advantages[0], ratio.clamp(0.9, 1.1) * advantages[0])


def plain_cispo(logprobs, old, advantages, _entropy):
    return -(logprobs - old).exp().clamp(0.9, 1.1).detach() * advantages * logprobs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "plain", "advantage"),
    [
        ("gspo", plain_gspo, None),
        ("cispo", plain_cispo, by_turn),
        (whole_episode, whole_episode, by_turn),
    ],
    ids=["gspo", "cispo", "own"],
)
def test_gradients_are_those_of_plain_autograd_though_episodes_span_pieces(loss, plain, advantage, make_config):
    algorithm = {"name": "dr_grpo", "loss": loss, "advantage": advantage, "clip_low": 0.1, "clip_high": 0.1}
    algorithm |= {"aggregation": "seq-mean-token-mean", "entropy_coef": 0.01}
    train = {"steps": 1, "lr": 3e-3, "mini_batch": 4, "token_budget": 16, "max_grad_norm": 1e9}
    config = make_config(algorithm=algorithm, train=train, filter={"strategy": "none"}, rollout={"context_turns": 1})
    episodes, row, seen = run_and_spy(config)
    start = copy.deepcopy(seen[0][0])
    values = []
    for number, (model, gradients) in enumerate(seen):
        model.set_attn_implementation("eager")
        start.set_attn_implementation("eager")
        model.zero_grad()
        group = episodes[4 * number : 4 * number + 4]
        mean = fmean(episode.total_reward for episode in group)
        given = advantage(group) if advantage else [[e.total_reward - mean] * len(e.turns) for e in group]
        total = 0
        for episode, of_turns in zip(group, given, strict=True):
            logprobs, entropy = plain_scores(model, episode)
            old = plain_scores(start, episode)[0].detach()
            turn_of = [max(n for n, turn in enumerate(episode.turns) if turn.start <= at) for at in episode.sampled]
            advantages = torch.tensor([of_turns[turn] for turn in turn_of])
            own = plain(logprobs, old, advantages, entropy)
            total = total + ((own[0] if isinstance(own, tuple) else own).mean() - 0.01 * entropy.mean()) / 4
        total.backward()
        values.append(total.item())
        assert_same_gradients(gradients, take_gradients(model), 1e-4)
    assert row["train/loss"] == pytest.approx(fmean(values), rel=1e-3, abs=1e-6)
    assert row["train/figures/worst"] < 0 if loss is whole_episode else 0 < row["train/clip_fraction"] < 1


def episode_of(*turns):
    episode = Episode(0, 0)
    for observation, reward in turns:
        start = len(episode.tokens)
        episode.append_sampled([1], [0.0])
        episode.turns.append(Turn(start, start, start + 1, observation, "", rewards=[reward]))
    return episode


def test_gigpo_on_a_case_worked_by_hand():
    """The paper's equations 3 and 5 to 8. The second episode sees `hall` twice, and only it sees `cellar`."""
    group = [
        episode_of(("hall", 0), ("door", 1)),
        episode_of(("hall", 0), ("cellar", 0), ("hall", 0), ("door", 1)),
        episode_of(("hall", 0), ("door", 0)),
    ]
    options = {"advantage": "gigpo", "turn_gamma": 0.5, "turn_weight": 2}
    hall = [0.5, 0.125, 0.5, 0]  # the discounted returns from there on, whose mean is 0.28125
    door = [1, 1, 0]
    expected = [
        [1 / 3 + 2 * 0.21875, 1 / 3 + 2 / 3],
        [1 / 3 - 2 * 0.15625, 1 / 3, 1 / 3 + 2 * 0.21875, 1 / 3 + 2 / 3],
        [-2 / 3 - 2 * 0.28125, -2 / 3 - 4 / 3],
    ]
    assert gigpo(group, AlgorithmConfig(name="dr_grpo", **options)) == [pytest.approx(own) for own in expected]
    scaled = gigpo(group, AlgorithmConfig(name="grpo", **options))
    assert scaled[2] == pytest.approx([-2 / 3 / stdev(door) - 0.5625 / stdev(hall), -2 / stdev(door)], rel=1e-4)


@pytest.mark.slow
def test_gigpo_trains_with_lora_kl_and_the_gradient_analysis(make_config):
    algorithm = {"advantage": "gigpo", "loss": "gspo", "kl_coef": 0.1, "importance_cap": 2}
    config = make_config(
        algorithm=algorithm, lora={"rank": 2}, gradients={"every": 1, "buckets": 2}, train={"mini_batch": 4}
    )
    assert (config.algorithm.clip_high, config.algorithm.averaging) == (4e-4, "seq-mean-token-mean")
    assert all(row["train/grad_norm"] > 0 and row["gradients/2/task"] > 0 for row in fastragen.train(config).metrics)


def test_a_loss_over_tokens_gives_the_same_update_by_either_way(make_config, tmp_path):
    def wrapped(**inputs):
        return losses.clipped_surrogate(
            *(inputs[name] for name in ("logprobs", "old_logprobs", "advantages", "config"))
        )

    def run(loss, name):
        algorithm = {"name": "ppo", "loss": loss, "importance_cap": 2}
        return run_and_spy(
            make_config(algorithm=algorithm, train={"steps": 1, "mini_batch": 4}, output_dir=str(tmp_path / name))
        )

    (_, direct_row, direct), (_, row, linearized) = run(None, "a"), run(wrapped, "b")
    for (_, expected), (_, actual) in zip(direct, linearized, strict=True):
        assert_same_gradients(actual, expected, 1e-4)
    assert row["train/clip_fraction"] == direct_row["train/clip_fraction"] > 0


NAN = float("nan")
MISTAKES = [
    ("advantage", lambda episodes: [0.0], "a list of 1 for the 4 episodes"),
    ("advantage", lambda episodes: 1.0, "a list with an item for each episode, not 1.0"),
    ("advantage", lambda episodes: [[1, 2, 3]] * 4, "3 numbers for episode 0 of group ., which has 2 turns"),
    ("advantage", lambda episodes: [NAN] * 4, "nan for episode 0 .* not finite"),
    ("advantage", lambda episodes: [None] * 4, "None for episode 0 .* not a number"),
    ("advantage", lambda episodes: episodes.reverse() or [0] * 4, "changed the list of episodes"),
    ("advantage", lambda episodes: 1 / 0, "raised ZeroDivisionError"),
    ("loss", lambda logprobs: logprobs[1:], r"the shape \(\d+,\) as the loss of an episode of \d+ sampled tokens"),
    ("loss", lambda logprobs: logprobs.sum().item(), "must return a tensor"),
    ("loss", lambda logprobs: logprobs.detach(), "does not depend on logprobs"),
    ("loss", lambda logprobs: logprobs.log(), r"a loss that is not finite \(nan\)"),
    ("loss", lambda logprobs: (logprobs - logprobs.detach()).sqrt(), "a gradient that is not finite"),
    ("loss", lambda logprobs: logprobs.nope, r"raised AttributeError.*test_own_functions.py, line \d+"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("key", "mistake", "cause"), MISTAKES, ids=[case[2][:20] for case in MISTAKES])
def test_a_mistake_names_the_function_and_the_cause_and_the_run_is_saved(key, mistake, cause, make_config):
    steps = []

    def my_advantage(episodes):
        return (mistake if steps else by_turn)(episodes)

    def my_loss(logprobs):
        return mistake(logprobs) if steps else -logprobs

    config = make_config(algorithm={key: my_advantage if key == "advantage" else my_loss}, rollout={"prompts": 2})
    with pytest.raises(RunError, match=rf"algorithm\.{key} \(.*my_{key}\) .*{cause}"):
        fastragen.train(config, callback=lambda metrics, _: steps.append(metrics))
    assert (Path(config.output_dir) / "checkpoints/step_000001").is_dir()


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"loss": lambda log_probs: 0}, "parameter 'log_probs'.* Did you mean 'logprobs'"),
        ({"loss": lambda reference_logprobs: 0}, "needs an algorithm.kl_coef"),
        ({"loss": "gsp"}, "Did you mean 'gspo'"),
        ({"name": "gspo"}, "Set algorithm.loss=gspo"),
        ({"advantage": lambda: 0}, "must take an argument"),
        ({"advantage": "gigpo", "name": "ppo"}, "algorithm.name=ppo decides the advantages"),
        ({"advantage": "gigpo", "credit": "turn"}, "algorithm.credit=turn decides the advantages"),
        ({"loss": "cispo", "dual_clip": 2}, "dual_clip has no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_is_read(algorithm, message):
    with pytest.raises(UserError, match=message):
        fastragen.train("quickstart", overrides={"algorithm": algorithm, "model.name": "no/such/model"})
