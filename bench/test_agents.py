"""Agents, beside the built-in loop and beside a sample for each call: `pytest bench/test_agents.py`."""

from functools import partial

import openai
import pytest
import torch

from bench.conftest import DEVICE, timed
from bench.long_prompts import plain_update, replies_behind, shared_update
from fastragen.config.schema import Config
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from fastragen.update.batch import targets_of
from fastragen_kernels.tree.forest import Target
from tests.support.agents import Responder, client_of, play_agent
from tests.support.chat import END
from tests.support.synthetic import SMOLLM2_135M, random_model, save_model
from tests.support.training import make_trainer

SHAPE = SMOLLM2_135M | {"max_position_embeddings": 8192}
TURNS = 2
CALLS = 20


def task_text(seed):
    return f"Task {seed}." + " goal" * 80


class Chatting:
    def reset(self, *, seed, options):
        return [{"role": "user", "content": task_text(seed)}], {}

    def step(self, action):
        return "Go on.", 0, False, False, {}


async def chatting(row, endpoint, connections=None):
    """Without `connections` its client makes its own, as most agents' do."""
    client = client_of(endpoint, openai.AsyncOpenAI, http_client=connections)
    messages = [{"role": "user", "content": task_text(row["seed"])}]
    for _ in range(TURNS):
        reply = await client.chat.completions.create(model=endpoint.model, messages=messages)
        messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
    return 0


def test_256_agents_at_once(tmp_path, note):
    model = save_model(tmp_path / "model", random_model("llama", **SHAPE))
    rollout = {"prompts": 32, "group_size": 8, "max_active": 256, "max_turns": TURNS, "max_tokens": 24}
    seconds, tokens = {}, {}
    sharing = partial(chatting, connections=openai.DefaultAsyncHttpxClient())
    agents = {"a client each": {"name": "agent", "run": chatting}, "one HTTP client": {"name": "agent", "run": sharing}}
    for name, env in ({"loop": {"name": Chatting}} | agents).items():
        config = Config(model={"name": model}, env=env, rollout=rollout, output_dir=str(tmp_path / name))
        trainer = make_trainer(config)
        collector, source = trainer.collector, trainer.stepper.source
        collector.validation(collector.validation_tasks()[:2])  # the cold start
        seconds[name], episodes = timed(lambda source=source: source.play(1, 0).episodes)
        tokens[name] = [episode.tokens for episode in episodes]
        assert all(len(episode.turns) == TURNS for episode in episodes)
    note(f"rollout of 256 episodes at once, {DEVICE}: the built-in loop {seconds['loop']:.1f} s")
    for name in agents:
        same = sum(ours == theirs for ours, theirs in zip(tokens[name], tokens["loop"], strict=True))
        extra = (seconds[name] - seconds["loop"]) / (256 * TURNS)
        note(
            f"  agents with {name}: {seconds[name]:.1f} s, {seconds[name] / seconds['loop']:.2f}×, "
            f"{1000 * extra:.1f} ms a call; {same} episodes have the same tokens"
        )


@pytest.mark.parametrize("kept", [CALLS, 1], ids=["whole history", "last exchange"])
def test_update_beside_a_sample_for_each_call(kept, note):
    """The calls grow evenly, so the plain way is timed on the two in the middle."""

    def agent(row, endpoint):
        client, history = client_of(endpoint), []
        for number in range(CALLS):
            history = [*history[-2 * kept :], {"role": "user", "content": f"{number}" + " goal" * 30}]
            messages = [{"role": "system", "content": " goal" * 2000}, *history]
            history.append(client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message)
        return 0

    (episode,) = play_agent(agent, Responder(lambda _: "goal" + " goal" * 27 + END), max_turns=CALLS)
    calls = [
        Target(episode.tokens[turn.context : turn.end], range(turn.start - turn.context, turn.end - turn.context))
        for turn in episode.turns
    ]
    model = random_model("llama", attention="sdpa", **SHAPE).to(DEVICE)
    warm_up = replies_behind(200, SHAPE["vocab_size"], replies=1)
    plain_update(model, warm_up)
    shared_update(Scorer(decoder_for(model), 1024), warm_up)
    sample, expected = timed(lambda: plain_update(model, calls[9:11]))
    scorer = Scorer(decoder_for(model), 1024)
    ours, logprobs = timed(lambda: shared_update(scorer, targets_of([episode])))
    note(
        f"update on {CALLS} calls that keep {kept} exchanges, {DEVICE}: fastragen {ours:.1f} s, "
        f"{scorer.costs.take()['computed']} tokens; a sample for each call {10 * sample:.0f} s, "
        f"{sum(len(call.tokens) for call in calls)} tokens; {10 * sample / ours:.1f}×"
    )
    first = sum(len(call.scored) for call in calls[:9])
    torch.testing.assert_close(logprobs[first : first + len(expected)], expected, rtol=1e-4, atol=1e-4)
