"""Training on tokens that were drawn from sets: under top-p and top-k, and under real clients' schemas."""

import pytest
import torch

import fastragen
from fastragen.config.schema import Config
from fastragen.update import learner
from tests.support.agents import claude_of
from tests.support.chat import TEMPLATE
from tests.support.forms import Verdict, parsing
from tests.support.helpers import assert_same_gradients, read_lines, require
from tests.support.jobs import results, run
from tests.support.restricted import as_booleans
from tests.support.stale import broken_off, start_early
from tests.support.synthetic import random_model, save_model
from tests.support.tiers import slow_case
from tests.support.training import assert_really_trained, make_trainer, spy, train

NUCLEUS = {"top_p": 0.8, "top_k": 40, "temperature": 0.9}
FREELY = {"think_budget": None, "max_tokens": 120, "max_turns": 2}
PARSING = {"name": "agent", "run": parsing}


@pytest.mark.parametrize(
    "changes",
    [{"rollout": NUCLEUS}, {"env": PARSING, "rollout": FREELY}, {"env": PARSING, "rollout": FREELY | NUCLEUS}],
    ids=["nucleus", "schema", "both"],
)
def test_gradients_are_those_of_a_plain_masked_softmax(make_config, changes, monkeypatch):
    algorithm = {"entropy_coef": 0.1, "aggregation": "token-mean", "correction": "none"}
    config = make_config(**changes, algorithm=algorithm, train={"steps": 1, "token_budget": 64, "max_grad_norm": 1e9})
    batches, accumulate = [], learner.Learner.accumulate_gradients
    monkeypatch.setattr(
        learner.Learner, "accumulate_gradients", lambda self, b, **k: batches.append(b) or accumulate(self, b, **k)
    )
    trainer = make_trainer(config)
    seen = spy(trainer.learner.optimizer, trainer.parts.policy.decoder.model)
    trainer.run()
    (batch,), ((trained, gradients),) = batches, seen
    model = random_model(tie_word_embeddings=True)
    model.load_state_dict(trained.state_dict())
    logprobs, entropies, sizes = [], [], []
    for episode in batch.episodes:
        logits = model(torch.tensor([episode.tokens])).logits[0] / config.rollout.temperature
        for at in episode.sampled:
            is_allowed = as_booleans(episode.token_sets[at])
            policy = torch.distributions.Categorical(logits=logits[at - 1].masked_fill(~is_allowed, -torch.inf))
            logprobs.append(policy.log_prob(torch.tensor(episode.tokens[at])))
            entropies.append(policy.entropy())
            sizes.append(int(is_allowed.sum()))
    logprobs = torch.stack(logprobs)
    (-batch.advantages * logprobs - 0.1 * torch.stack(entropies)).mean().backward()
    assert (logprobs - batch.engine_logprobs).abs().max() < 1e-4 and 1 < max(sizes) <= 40
    assert min(sizes) == 1 or "env" not in changes
    assert_same_gradients(gradients, {name: own.grad for name, own in model.named_parameters()}, 1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "collapse": {"every": 1}, "eval": {"every": 1}},
        slow_case({"algorithm": {"kl_coef": 0.1, "kl_estimator": "exact"}, "lora": {"rank": 2}}),
        slow_case({"algorithm": {"loss": "gspo"}, "train": {"mini_batch": 4}, "gradients": {"every": 1, "buckets": 2}}),
        slow_case({"filter": {"screen": True, "pilots": 2, "metric": "entropy"}, "rollout": {"context_turns": 1}}),
    ],
    ids=["ppo", "exact", "gspo", "screen"],
)
def test_with_other_features(make_config, changes):
    rows = train(make_config(**changes | {"rollout": NUCLEUS | changes.get("rollout", {})}))
    first, last = (row for row in rows if row["step"])
    assert all(row["rollout/logprob_gap"] < 1e-4 and row["train/grad_norm"] > 0 for row in (first, last))
    if "train/kl" in first:  # the reference is under the same sets
        assert abs(first["train/kl"]) < 1e-6 < last["train/kl"] < 0.5


@pytest.mark.parametrize("changes", [{"rollout": NUCLEUS}, slow_case({"env": PARSING, "rollout": FREELY})])
def test_replies_go_on_across_updates(make_config, monkeypatch, changes):
    start_early(monkeypatch.setattr)
    rollout = changes["rollout"] | {"staleness": 2}
    config = make_config(**changes | {"rollout": rollout}, train={"steps": 4}, collapse={"every": 1})
    assert_really_trained(config, train(config))
    assert broken_off(config) or "env" in changes


@pytest.mark.slow
def test_two_ranks_and_resuming(make_config, tmp_path):
    config, parted = (make_config(rollout=NUCLEUS, output_dir=str(tmp_path / name)) for name in ("run", "parted"))
    run(config, ranks=2)
    assert_really_trained(config, read_lines(tmp_path / "run/metrics.jsonl"))
    fastragen.train(parted, overrides={"train.steps": 1})
    fastragen.train(parted, resume=True)
    torch.testing.assert_close(results(parted)[1], results(config)[1], rtol=0, atol=1e-4)


def test_a_teacher_teaches_under_a_schema_and_not_under_a_nucleus(make_config, tmp_path):
    teacher = {"name": save_model(tmp_path / "teacher", random_model(seed=1))}
    config = make_config(env=PARSING, rollout=FREELY, teacher=teacher)
    rows = train(config)
    assert_really_trained(config, rows)
    assert 0 < rows[-1]["train/teacher_divergence"] < 1  # over the whole vocabulary it is above 1
    with pytest.raises(ValueError, match="already favours"):
        Config.model_validate(config.model_dump() | {"rollout": NUCLEUS})


def with_anthropic(row, endpoint):
    messages = [{"role": "user", "content": f"Task {row['seed']}."}]
    reply = claude_of(endpoint).messages.parse(
        model=endpoint.model, max_tokens=120, messages=messages, output_format=Verdict
    )
    return float(reply.parsed_output.is_sure)


def with_pydantic_ai(kind):
    async def agent(row, endpoint):
        from pydantic_ai import Agent, NativeOutput
        from pydantic_ai.models import anthropic, openai
        from pydantic_ai.providers.anthropic import AnthropicProvider
        from pydantic_ai.providers.openai import OpenAIProvider

        if kind == "anthropic":
            provider = AnthropicProvider(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key)
            model = anthropic.AnthropicModel(endpoint.model, provider=provider)
        else:
            provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
            api = openai.OpenAIResponsesModel if kind == "responses" else openai.OpenAIChatModel
            model = api(endpoint.model, provider=provider)
        output_type = NativeOutput(Verdict) if kind == "native" else Verdict
        return float((await Agent(model, output_type=output_type).run(f"Task {row['seed']}.")).output.is_sure)

    return agent


@pytest.mark.parametrize(
    "client",
    [
        "openai",
        slow_case("anthropic"),
        *(
            pytest.param(f"pydantic-ai {kind}", marks=pytest.mark.peers)
            for kind in ("chat", "native", "responses", "anthropic")
        ),
    ],
)
def test_a_real_client_gets_its_object_from_a_random_model_and_trains_it(make_config, tmp_path, client):
    agent = {"openai": parsing, "anthropic": with_anthropic}.get(client)
    if agent is None:
        require("pydantic_ai", "test-peers")
        agent = with_pydantic_ai(client.split()[1])
    rollout = FREELY | {"max_tokens": 600, "prompts": 2}
    config = make_config(env={"name": "agent", "run": agent}, rollout=rollout, model={"chat_template": str(TEMPLATE)})
    assert_really_trained(config, train(config))
    episodes = read_lines(tmp_path / "run/rollouts/train_000001.jsonl")
    assert all(own["cut_off"] or not (own["forfeit"] or own["error"]) for own in episodes), episodes[0]["notes"]
    assert sum(bool(own["cut_off"]) for own in episodes) < len(episodes) / 2
