"""Tool calls in an episode: how they run, and what the model is shown."""

import asyncio
import sys
import threading
from typing import Literal

import pytest
from pydantic import BaseModel
from transformers.utils import get_json_schema

from fastragen.config.schema import EnvConfig
from fastragen.envs.task.registry import load_task
from fastragen.envs.task.tools import tool_of, typed_call
from fastragen.episode import ToolCall
from fastragen.errors import UserError
from fastragen.rollout.summary import summarize
from tests.support.chat import END, TOKENIZER, Asking, add, call, echo, play_chat

ANSWER = f"5{END}"


def calls_of(reply, *tools, **settings):
    (episode,) = play_chat([reply + END, ANSWER], {"tools": list(tools)}, **settings)
    assert (episode.error, episode.total_reward, len(episode.turns)) == (None, 1, 2)
    return episode.turns[0].calls


def test_results_come_back_in_the_tool_role_and_carry_no_loss():
    asked = call("add", '{"a": 2, "b": 3}') + "\n" + call("echo", '{"text": "hi"}')
    (episode,) = play_chat([asked + END, ANSWER], {"tools": [add, echo]})
    functions = [{"name": "add", "arguments": {"a": 2, "b": 3}}, {"name": "echo", "arguments": {"text": "hi"}}]
    messages = [
        {"role": "user", "content": "2 + 3?"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": function} for function in functions]},
        {"role": "tool", "content": "5"},
        {"role": "tool", "content": "hi"},
    ]
    expected = TOKENIZER.apply_chat_template(messages, [add, echo], add_generation_prompt=True, return_dict=False)
    assert episode.tokens[: episode.turns[1].start] == expected
    assert TOKENIZER.decode([episode.tokens[at] for at in episode.sampled]) == asked + END + ANSWER
    assert [turn.rewards for turn in episode.turns] == [[], [1]]


def test_parallel_calls_run_together_whether_plain_or_async():
    meeting = threading.Barrier(3, timeout=20)

    def plain() -> str:
        """Wait for the others."""
        meeting.wait()
        return "met"

    async def later() -> str:
        """Wait for the others."""
        return await asyncio.to_thread(plain)

    assert [own.result for own in calls_of(call("plain") + call("later") + call("plain"), plain, later)] == ["met"] * 3


def test_blocking_false_keeps_plain_tools_on_the_main_thread():
    def where() -> bool:
        """Say where it runs."""
        return threading.current_thread() is threading.main_thread()

    for blocking, expected in ((None, "False"), (False, "True")):
        (episode,) = play_chat([call("where") + END, ANSWER], {"tools": [where], "blocking": blocking})
        assert episode.turns[0].calls[0].result == expected


def divide(by: float) -> float:
    """Divide 1 by it."""
    return 1 / by


def leave() -> None:
    """End the program."""
    sys.exit(3)


@pytest.mark.parametrize(
    ("reply", "failure", "shown"),
    [
        (call("divide", '{"by": 0}'), "error", "Error: ZeroDivisionError: division by zero"),
        (call("divide", '{"by": "many"}'), "error", "Error: wrong arguments. by: Input should be a valid number"),
        (call("divide", '{"by": 1, "to": 2}'), "error", "to: Extra inputs are not permitted"),
        (call("divide"), "error", "by: Field required"),
        (call("leave"), "error", "SystemExit: 3"),
        (call("multiply"), "unknown", "there is no tool 'multiply'. The tools are divide, leave."),
        (call("divide", "{by: 2}"), "malformed", "Expecting property name"),
        (call("divide", "[2]"), "malformed", "arguments are not an object"),
        (call("divide", '{"by": NaN}'), "malformed", "cannot be read"),
        (call("divide", '{"by": ' + "[" * 70 + "]" * 70 + "}"), "malformed", "nested too deeply"),
        ("<tool_call>[1]</tool_call>", "malformed", "it has no name"),
        ('<tool_call>{"name": "divide"', "malformed", "it is incomplete"),
    ],
)
def test_a_mistake_is_shown_to_the_model_which_goes_on(reply, failure, shown):
    (made,) = calls_of(reply, divide, leave)
    assert made.failure == failure
    assert shown in made.result


def test_a_tool_that_hangs_is_given_up_on():
    release = threading.Event()

    def stuck() -> None:
        """Hang."""
        release.wait(30)

    async def asleep() -> None:
        """Hang."""
        await asyncio.sleep(30)

    made = calls_of(call("stuck") + call("asleep") + call("add", '{"a": 1}'), stuck, asleep, add, env_timeout=1)
    release.set()
    assert [own.result for own in made] == [*["Error: the tool did not return within 1 s."] * 2, "2"]


def test_a_result_past_the_context_ends_the_episode_and_is_not_kept_whole():
    def flood() -> str:
        """Say much."""
        return "word " * 10**6

    (episode,) = play_chat([call("flood") + END], {"tools": [flood]}, context=1000)
    assert (episode.out_of_context, len(episode.turns), len(episode.turns[0].calls[0].result)) == (True, 1, 2000)


class Point(BaseModel):
    x: int


def typed(point: Point, scale: float, copy: str, mode: Literal["a", "b"] = "a", limit: int | None = None) -> dict:
    """Has no section on its arguments."""
    return {"seen": repr((point, scale, copy, mode, limit)), "é": None}


def test_arguments_get_their_types_and_a_dict_comes_back_as_json():
    (made,) = calls_of(call("typed", '{"point": {"x": "1"}, "scale": 2, "copy": 7}'), typed)
    assert made.result == """{"seen": "(Point(x=1), 2, '7', 'a', None)", "é": null}"""
    (as_text,) = calls_of(call("add", '"{\\"a\\": 4}"'), add)
    assert (as_text.arguments, as_text.result) == ({"a": 4}, "5")


def test_a_schema_is_the_one_that_transformers_makes_or_else_comes_from_the_hints():
    assert tool_of(add, True).schema == get_json_schema(add)
    function = tool_of(typed, True).schema["function"]
    assert (function["description"], function["parameters"]["required"]) == (typed.__doc__, ["point", "scale", "copy"])
    assert function["parameters"]["properties"]["mode"] == {"default": "a", "enum": ["a", "b"], "type": "string"}


def undocumented(a: int): ...
def untyped(a):
    """Doc."""


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([undocumented], "undocumented needs a docstring"),
        ([untyped], "untyped needs a name and a type hint, and `a`"),
        ([add, add], "Two tools are named add"),
        ([Asking], "must be a function or a method"),
        ("tests.support.chat:ad", "env.tools: .* Did you mean 'add'"),
        ({"add": add}, "env.tools"),
    ],
)
def test_a_function_that_makes_no_tool_is_refused(tools, message):
    with pytest.raises(UserError, match=message):
        load_task(EnvConfig(name=Asking, tools=tools))


class Counter:
    def reset(self, *, seed, options):
        self.count = 0
        return [{"role": "user", "content": "Count to 5."}], {"tools": [self.bump, self.read]}

    def bump(self, by: int) -> None:
        """Add to the count."""
        self.count += by

    def read(self) -> int:
        """Give the count."""
        return self.count

    def step(self, action):
        return [{"role": "user", "content": "Sure?"}], float(self.count), action == "yes", False, {}


def test_a_class_gives_messages_and_tools_which_run_in_order():
    first = call("bump", '{"by": 2}') + call("read") + call("bump", '{"by": 3}') + call("read") + END
    episodes = play_chat([first, f"done{END}", f"yes{END}"], {"name": Counter}, groups=(0, 0))
    for episode in episodes:
        assert [own.result for own in episode.turns[0].calls] == ["None", "2", "None", "5"]
        assert [(turn.observation, turn.rewards) for turn in episode.turns[1:]] == [
            ("None\n2\nNone\n5", [5]),
            ("Sure?", [5]),
        ]


def test_a_class_that_uses_the_key_for_something_else_keeps_its_format(caplog):
    class Workshop(Asking):
        def reset(self, *, seed, options):
            return "Build.", {"tools": ["hammer"]}

    assert play_chat([ANSWER], {"name": Workshop}, max_turns=1)[0].format == "tags"
    assert "not a list of functions" in caplog.text


def test_calls_failures_and_time_are_logged_for_each_tool():
    reply = call("add", '{"a": 1}') + call("add") + call("invented") + "<tool_call>" + END
    metrics = summarize(play_chat([reply, ANSWER], {"tools": [add, echo]}, groups=(0, 1)), "train")
    logged = {key.removeprefix("train/tools/"): value for key, value in metrics.items() if "/tools/" in key}
    assert logged.pop("add/seconds") > 0
    assert logged == {
        "add/calls": 2, "add/failures": 1, "echo/calls": 0, "echo/failures": 0,
        "unknown_calls": 1, "malformed_calls": 1,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("text", "arguments"),
    [("add(1, b=2)", {"a": 1, "b": 2}), ("add()", {}), ("add(1, 2, 3)", None), ("add(x)", None), ("add 1", None)],
)
def test_a_call_that_a_person_types(text, arguments):
    assert typed_call(text, [get_json_schema(add)]) == (None if arguments is None else ToolCall("add", arguments))


def test_a_tool_that_always_fails_gets_a_notice(caplog):
    calls_of(call("divide", '{"by": 0}') * 4 + call("add") * 4 + call("add", '{"a": 1}'), divide, add)
    (notice,) = caplog.messages
    assert "All 4 calls of the tool divide failed" in notice and "ZeroDivisionError" in notice
