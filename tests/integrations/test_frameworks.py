"""The OpenAI Agents SDK, LangGraph and smolagents, as they are installed."""

import pytest

from tests.support.agents import ASKED, Responder, play_agent
from tests.support.chat import END, TEMPLATE, call, is_five
from tests.support.helpers import require
from tests.support.synthetic import random_model, save_model
from tests.support.training import assert_really_trained, train

pytestmark = pytest.mark.peers
NAMES = ["agents_sdk", "agents_sdk_streamed", "langgraph", "of_smolagents"]


@pytest.fixture
def frameworks():
    require("smolagents", "test-peers")
    from tests.support import frameworks

    return frameworks


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_call_and_an_answer_make_one_sequence(frameworks, name, caplog):
    (episode,) = play_agent(getattr(frameworks, name), env={"reward": is_five})
    assert (episode.error, episode.success, len(episode.turns), len(episode.sequences())) == (None, True, 2, 1)
    assert episode.turns[0].calls[0].result == "5"
    assert not caplog.messages


def test_the_agents_sdk_sends_no_traces_and_its_errors_are_the_models(frameworks, monkeypatch):
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    engine = Responder(lambda _: call("no_such_tool") + END)
    (episode,) = play_agent(frameworks.agents_sdk, engine, {"reward": is_five})
    assert (episode.usable, episode.forfeit) == (True, "agent_failed")
    frameworks.PROCESSOR.force_flush()
    assert frameworks.TRACES == []
    frameworks.agents.set_tracing_disabled(False)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "0")
    play_agent(frameworks.agents_sdk, env={"reward": is_five})
    frameworks.PROCESSOR.force_flush()
    assert frameworks.TRACES
    frameworks.TRACES.clear()


def test_smolagents_rewrites_its_history_which_makes_a_branch(frameworks):
    last = call("final_answer", '{"answer": "5"}')
    engine = Responder(lambda prompt: (last if "Observation:\n5" in prompt else ASKED) + END)
    (episode,) = play_agent(frameworks.of_smolagents, engine, {"reward": is_five})
    assert (episode.error, episode.success, len(episode.sequences())) == (None, True, 2)
    assert episode.turns[1].shared == episode.turns[0].start


@pytest.mark.parametrize("name", NAMES)
def test_each_trains(frameworks, name, make_config, tmp_path):
    model = save_model(tmp_path / "model", random_model(max_position_embeddings=16384))
    config = make_config(
        model={"name": model, "chat_template": str(TEMPLATE)},
        env={"name": "agent", "run": getattr(frameworks, name), "reward": lambda answer, row: len(answer.encode())},
        rollout={"prompts": 1, "max_turns": 3, "think_budget": None},
        train={"steps": 1},
    )
    rows = train(config)
    assert_really_trained(config, rows)
    assert rows[-1]["train/failed_episodes"] == 0
