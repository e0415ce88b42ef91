"""Tool calls through the real chat templates that TRL ships. The replies are written here as each model writes them."""

import json
import re
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers.utils import get_json_schema

from fastragen.config.schema import RolloutConfig
from fastragen.episode import ToolCall
from fastragen.errors import UserError
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.protocol import Brief, Draft
from tests.support.agents import client_of, outcome
from tests.support.chat import add, echo, play_chat
from tests.support.hard_calls import NAMES, exactly, hard_calls
from tests.support.helpers import require
from tests.support.lessons import learnt, lessons
from tests.support.scripted import ScriptedEngine
from tests.support.synthetic import byte_tokenizer

pytestmark = pytest.mark.peers
MARKERS = r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|<｜[^｜]+｜>|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|s)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"  # noqa: E501, RUF001
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 3?"}]
CALLS = [("add", {"a": 2, "b": 3}, "5"), ("echo", {"text": "7"}, "7")]


class Model(NamedTuple):
    eos: str
    replies: list[str]  # each of the calls, and then the answer
    thinking: str | None = None  # the answer, after reasoning


HERMES = [
    '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call><|im_end|>',
    '<tool_call>\n{"name": "echo", "arguments": {"text": "7"}}\n</tool_call><|im_end|>',
    "5<|im_end|>",
]
XML = [
    "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>\n</tool_call><|im_end|>",
    "<tool_call>\n<function=echo>\n<parameter=text>\n7\n</parameter>\n</function>\n</tool_call><|im_end|>",
    "5<|im_end|>",
]
LLAMA = Model(
    "<|eot_id|>",
    [
        '{"name": "add", "parameters": {"a": 2, "b": 3}}<|eot_id|>',
        '{"name": "echo", "parameters": {"text": "7"}}<|eot_id|>',
        "5<|eot_id|>",
    ],
)
GEMMA = Model(
    "<eos>",
    [
        "<|tool_call>call:add{a:2,b:3}<tool_call|><|tool_response>",
        '<|tool_call>call:echo{text:<|"|>7<|"|>}<tool_call|><|tool_response>',
        "5<turn|>",
    ],
    "<|channel>thought\nso it is\n<channel|>5<turn|>",
)
MODELS = {
    "qwen2_5": Model("<|im_end|>", HERMES),
    "qwen3": Model("<|im_end|>", HERMES, "<think>\nso it is\n</think>\n\n5<|im_end|>"),
    "qwen3_5_nothink": Model("<|im_end|>", XML),
    "qwen3_5_think": Model("<|im_end|>", [f"\n</think>\n\n{xml}" for xml in XML], "so it is\n</think>\n\n5<|im_end|>"),
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "gemma4": GEMMA,
    "gemma4_v10": GEMMA,
    "gptoss": Model(
        "<|return|>",
        [
            ' to=functions.add<|channel|>commentary json<|message|>{"a": 2, "b": 3}<|call|>',
            ' to=functions.echo<|channel|>commentary json<|message|>{"text": "7"}<|call|>',
            "<|channel|>final<|message|>5<|return|>",
        ],
        "<|channel|>analysis<|message|>so it is<|end|><|start|>assistant<|channel|>final<|message|>5<|return|>",
    ),
    "glm4moe": Model(
        "<|endoftext|>",
        [
            "\n<think></think>\n<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n<arg_key>b</arg_key>\n<arg_value>3</arg_value>\n</tool_call><|observation|>",
            "\n<think></think>\n<tool_call>echo\n<arg_key>text</arg_key>\n<arg_value>7</arg_value>\n</tool_call><|observation|>",
            "\n<think></think>\n5<|user|>",
        ],
        "\n<think>so it is</think>\n5<|user|>",
    ),
    "mistral_medium_3_5": Model(
        "</s>",
        ['[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}</s>', '[TOOL_CALLS]echo[ARGS]{"text": "7"}</s>', "5</s>"],
        "[THINK]so it is[/THINK]5</s>",
    ),
}


def templates():
    require("trl", "test-peers")
    return Path(find_spec("trl").origin).with_name("chat_templates")


def tokenizer_with(name, eos="<eos>"):
    """The models' own vocabularies cannot be downloaded without an account, but their markers are tokens here too."""
    source = (templates() / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = byte_tokenizer(source)
    markers = sorted(set(re.findall(MARKERS, source)))
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": eos, "extra_special_tokens": markers})
    return tokenizer


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_of_two_calls_is_what_the_template_writes(name):
    model = MODELS[name]
    tokenizer = tokenizer_with(name, model.eos)
    (episode,) = play_chat(model.replies, {"observation": MESSAGES, "tools": [add, echo]}, tokenizer)
    assert [(c.name, c.arguments, c.result) for turn in episode.turns for c in turn.calls] == CALLS
    assert episode.success
    assert tokenizer.decode([episode.tokens[at] for at in episode.sampled]) == "".join(model.replies)

    messages = list(MESSAGES)
    for number, turn in enumerate(episode.turns):
        own = tokenizer.apply_chat_template(messages, [add, echo], add_generation_prompt=True, return_dict=False)
        if number and name == "gemma4_v10":  # it drops from the history the empty thought that it had prompted with
            seen = tokenizer.decode(episode.tokens[: turn.start])
            assert seen.replace("<|channel>thought\n<channel|>", "", 1) == tokenizer.decode(own)
        else:
            assert episode.tokens[: turn.start] == own
        for tool, arguments, result in CALLS[number : number + 1]:
            made = {"id": f"abcdefgh{number}", "type": "function", "function": {"name": tool, "arguments": arguments}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [made]})
            messages.append({"role": "tool", "name": tool, "tool_call_id": made["id"], "content": result})


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.thinking])
def test_reasoning_is_found_in_the_models_own_markers(name):
    tokenizer = tokenizer_with(name, MODELS[name].eos)
    env = {"observation": MESSAGES, "reward": lambda completions: [completions[0][0]["content"] == "5"]}
    (episode,) = play_chat([MODELS[name].thinking], env, tokenizer)
    assert episode.rewards == {"lambda": name.startswith(("gemma", "gptoss", "mistral"))}  # think tags stay in it
    (turn,) = episode.turns
    assert tokenizer.decode(episode.tokens[turn.reasoning_start : turn.reasoning_end]).strip() == "so it is"
    assert (turn.thought, turn.actions) == ("so it is", ["5"])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gptoss", '<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":4}<|call|>'),  # noqa: E501
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": "4"}}<|eom_id|>'),
        ("llama3_2", '{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 4}}<|eot_id|>'),
        ("gemma4", "<|tool_call>call:add{a:1}<tool_call|><|tool_call>call:add{a:4}<tool_call|><|tool_response>"),
    ],
)  # fmt: skip
def test_calls_as_the_models_write_them_and_their_templates_do_not(name, reply):
    tokenizer = tokenizer_with(name, MODELS[name].eos)
    ends = ["<|eom_id|>"] if name == "llama3_1" else []
    (episode,) = play_chat([reply, MODELS[name].replies[-1]], {"tools": [add]}, tokenizer, end_tokens=ends)
    first, second = episode.turns
    assert (first.calls[-1].result, first.content, episode.success) == ("5", "", True)
    between = tokenizer.decode(episode.tokens[first.end : second.start])
    assert between.startswith(("<|start|>functions.add", "<|start_header_id|>ipython", "response:add"))
    assert len(re.findall(r"[25]", between)) == len(first.calls)


@pytest.mark.parametrize("think", [True, False])
def test_every_template_reads_back_what_it_writes_or_is_refused(think):
    """This is what `sft` teaches. A template that is refused says why."""
    calls = [ToolCall("echo", {"text": 'a "b"\n<|im_end|> é'})]
    brief = Brief("Be brief.", 1, [get_json_schema(echo)])
    with_tools, faults = set(), {}
    for path in sorted(templates().glob("*.jinja")):
        try:
            chat = ChatFormat(tokenizer_with(path.stem), RolloutConfig(think=think))
        except UserError as error:
            assert "does not know those markers" in str(error) and path.stem.startswith(("inkling", "muse")), path.name
            continue
        drafts = [Draft("so it is", ["5"]), Draft("", ["5"])]
        try:
            chat.tools  # noqa: B018
            drafts += [Draft("so it is", [], calls), Draft("", [], calls)]
            with_tools.add(path.stem)
        except UserError as error:
            assert re.search("leaves out tools|known syntaxes|fails on a conversation", str(error)), path.name
        for draft in drafts:
            own = brief if draft.calls else Brief()
            prompt = chat.first_prompt(own, "2 + 3?")
            try:
                reply = chat.parse(prompt, chat.write(prompt, draft), own)
            except UserError as error:
                faults[path.stem] = str(error)
                continue
            can_think = think and not chat.markers.closed_by(chat.template.decode(prompt))
            expected = draft.reasoning if can_think else "", list(draft.actions), list(draft.calls)
            if (reply.thought or "", reply.actions, reply.calls) != expected:
                faults[path.stem] = reply.text
    assert not faults, "\n".join(f"{name}: {fault!r:.300}" for name, fault in faults.items())
    assert with_tools >= set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_sft_shows_a_prompts_turns_as_the_template_does_and_learns_only_the_completion(name, tmp_path):
    tokenizer = tokenizer_with(name, MODELS[name].eos)
    made = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    prompt = [
        *MESSAGES,
        {"role": "assistant", "content": "Six."},
        {"role": "user", "content": "Check."},
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "name": "add", "tool_call_id": made["id"], "content": "5"},
    ]
    tools = [get_json_schema(add)]
    mention = "Cut at `</think>` or <think>, and then 5"
    rows = [{"prompt": prompt, "completion": reply, "tools": tools} for reply in ("5", mention)]
    plain, mentioning = sorted(lessons(tmp_path, rows, tokenizer=tokenizer), key=lambda episode: len(episode.tokens))
    own = tokenizer.apply_chat_template(prompt, tools, add_generation_prompt=True, return_dict=False)
    assert plain.tokens[: plain.sampled[0]] == own
    assert learnt(mentioning, tokenizer) == learnt(plain, tokenizer).replace("5", mention)


# One for each syntax, and for each way in which its templates write values.
WRITERS = [
    *("qwen3", "qwen3_5_think", "qwen3_6", "qwen3_coder", "nemotron_3_nano", "glm4moe", "glm5"),
    *("gemma4", "gemma4_v10", "gptoss", "mistral_medium_3_5", "llama3_1"),
]


def read_back(chat, prompt, calls, tools):
    return chat.parse(prompt, chat.write(prompt, Draft("", [], calls)), Brief(tools=tools)).calls


@pytest.mark.parametrize("name", WRITERS)
def test_hard_calls_are_read_as_the_template_writes_them(name):
    chat = ChatFormat(tokenizer_with(name), RolloutConfig())
    prompt = chat.first_prompt(Brief(), "Go.")
    for seed in range(200):
        calls, tools = hard_calls(seed, 3 if chat.tools.takes_several_calls else 1, NAMES[:-1])
        assert exactly(read_back(chat, prompt, calls, tools)) == exactly(calls)


def bfcl_values(answer):
    """Return the values that an answer stands for. Each member of its objects lists the acceptable ones."""
    if isinstance(answer, list):
        return list(map(list, product(*map(bfcl_values, answer))))
    if not isinstance(answer, dict):
        return [answer]
    options = {
        key: [own for option in listed for own in bfcl_values(option)] for key, listed in answer.items() if listed
    }
    count = max(map(len, options.values()), default=1)
    # Enough of them to hold each value. An empty text says that the argument may be left out.
    chosen = [{key: listed[number % len(listed)] for key, listed in options.items()} for number in range(count)]
    return [{key: value for key, value in own.items() if value != ""} for own in chosen]


@pytest.mark.parametrize("name", WRITERS)
def test_the_calls_of_bfcl_are_read_as_the_template_writes_them(name, data):
    questions, answers = (
        [json.loads(line) for line in (data / "bfcl" / file).read_text(encoding="utf-8").splitlines()]
        for file in ("live_simple.jsonl", "live_simple_answers.jsonl")
    )
    chat = ChatFormat(tokenizer_with(name), RolloutConfig())
    prompt = chat.first_prompt(Brief(), "Go.")
    written, changed = 0, []
    for question, answer in zip(questions, answers, strict=True):
        tools = [{"type": "function", "function": function} for function in question["function"]]
        ((tool, acceptable),) = answer["ground_truth"][0].items()
        for arguments in bfcl_values(acceptable):
            calls = [ToolCall(tool, arguments)]
            written += 1
            if exactly(found := read_back(chat, prompt, calls, tools)) != exactly(calls):
                changed.append((calls, found))
    assert (len(questions), written, len(changed)) == (258, 395, 0), changed[:3]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6", "glm4moe"])
def test_a_mention_of_the_closing_tag_stays_in_a_history_that_is_rendered_anew(name):
    tokenizer = tokenizer_with(name)
    mention = "Cut the log at `</think>` and keep the rest."
    messages = [*MESSAGES, {"role": "assistant", "content": mention}, MESSAGES[1]]
    engine = ScriptedEngine(tokenizer.encode("5<eos>", add_special_tokens=False))
    _, episode = outcome(
        lambda e: client_of(e).chat.completions.create(model="any", messages=messages), engine, tokenizer=tokenizer
    )
    assert mention in tokenizer.decode(episode.tokens)
