"""OpenEnv servers as tasks, against the real package."""

from contextlib import ExitStack

import pytest

from fastragen import check_env
from fastragen.config.schema import EnvConfig
from fastragen.envs.task.registry import load_task
from fastragen.errors import UserError
from fastragen.rollout.instance import TaskInstance
from tests.support.chat import END, TOKENIZER, call, play_chat
from tests.support.helpers import require
from tests.support.scripted import ScriptedEngine
from tests.support.training import assert_really_trained, train

pytestmark = pytest.mark.peers


@pytest.fixture
def serving():
    require("openenv", "test-peers")
    from tests.support.openenv_server import serving

    return serving


def test_an_action_of_one_text_is_the_answer(serving):
    with serving("text") as url:
        env = {"name": "openenv", "url": url, "options": {"start": 1}}
        reached, missed = play_chat([f"a{END}"], env, groups=(0, 1), format="chat", max_turns=2)
        check_env("openenv", ["a"], {"url": url})
    assert [(turn.observation, turn.rewards) for turn in reached.turns] == [("Go to 3.", [-0.25]), ("At 2.", [1])]
    assert (reached.success, missed.success, missed.total_reward) == (True, False, -0.5)


def test_an_action_of_several_fields_is_a_tool_whose_steps_give_rewards_and_end_the_episode(serving):
    replies = [call("act", '{"by": "far"}') + END, call("act", '{"by": 1}') + call("act", '{"by": 2}') * 2 + END]
    with serving("fields") as url:
        (episode,) = play_chat(replies, {"name": "openenv", "url": url})
    (function,) = (schema["function"] for schema in episode.tools)
    assert (function["description"], list(function["parameters"]["properties"])) == (
        "Move along the line.",
        ["by", "note"],
    )
    mistaken, moved = episode.turns
    assert mistaken.calls[0].failure == "error" and "by: Input should be a valid integer" in mistaken.calls[0].result
    assert [own.result for own in moved.calls] == ["At 1.", "At 3.", ""]
    assert (moved.rewards, episode.success) == ([-0.25, 1], True)


def test_mcp_tools_are_the_models_tools(serving):
    replies = [call("shout", '{"text": "hi"}') + call("shout") + END, f"HI{END}"]
    with serving("mcp") as url:
        (episode,) = play_chat(replies, {"name": "openenv", "url": url, "reward": lambda answer, row: answer == "HI"})
    loud, wrong = episode.turns[0].calls
    assert (episode.turns[0].observation, loud.result, wrong.failure, episode.success) == (
        "Shout.",
        "HI",
        "error",
        True,
    )
    assert "Say it loudly." in TOKENIZER.decode(episode.tokens)


def test_what_the_model_sees_of_an_mcp_result(serving):
    from tests.support.openenv_server import RESULTS

    with serving("mcp") as url:
        instance = TaskInstance(load_task(EnvConfig(name="openenv", url=url)), 0, "train", 10)
        for number, (_, *expected) in enumerate(RESULTS):
            for name, text in zip(["unhinted", "hinted"], expected, strict=True):
                if text is not None:
                    output, _ = instance.tools[name].run({"number": number}, 10)
                    assert (output.text, output.failed) == (text, text.startswith("Error")), (name, number)
        instance.close()


def test_a_server_with_too_few_sessions_says_what_to_change(serving):
    with serving("text", sessions=1) as url:
        env = {"name": "openenv", "url": url}
        assert all(e.success for e in play_chat([f"abc{END}"], env, groups=[0] * 8, format="chat", max_active=1))
        task = load_task(EnvConfig(**env))
        held = TaskInstance(task, 0, "train", 10)
        with pytest.raises(RuntimeError, match=r"CAPACITY_REACHED.*lower rollout\.max_active"):
            TaskInstance(task, 0, "train", 10)
        held.close()


def test_an_episode_starts_again_when_its_server_restarts(serving):
    with ExitStack() as first, ExitStack() as second:
        url = first.enter_context(serving("text"))

        class Restarting(ScriptedEngine):
            def submit(self, key, request):
                if key == 0 and key in self.requests:
                    first.close()
                    second.enter_context(serving("text", port=int(url.rpartition(":")[2])))
                super().submit(key, request)

        engine = Restarting(TOKENIZER.encode(f"a{END}"))
        (episode,) = play_chat(engine, {"name": "openenv", "url": url}, format="chat")
    assert ([turn.observation for turn in episode.turns], episode.success) == (["Go to 3.", "At 1.", "At 2."], True)
    assert list(map(len, engine.requests.values())) == [2, 3]


def test_what_is_no_openenv_server_is_refused(serve):
    with pytest.raises(UserError, match="no OpenEnv server answers"):
        load_task(EnvConfig(name="openenv", url=serve(lambda *_: (404, b"")).url))


def test_it_trains(serving, make_config):
    with serving("text", sessions=16) as url:
        config = make_config(env={"name": "openenv", "url": url, "reward": lambda answer, row: len(answer) / 10})
        assert_really_trained(config, train(config))
