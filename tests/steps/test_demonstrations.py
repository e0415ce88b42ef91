"""The tokens that `sft` shows, and those that carry loss."""

import json

import openai
import pytest
from datasets import Dataset
from transformers.utils import get_json_schema

from fastragen.errors import UserError
from fastragen.run.folder import write_episodes
from tests.support.agents import play_agent
from tests.support.chat import END, TOKENIZER, add, call, echo, play_chat
from tests.support.data_sets import chat
from tests.support.helpers import ROOT, read_lines
from tests.support.lessons import learnt, lessons
from tests.support.scripted import ScriptedEngine

CASES = {case["name"]: case["row"] for case in read_lines(ROOT / "tests/cases/chats.jsonl")}
TOOLS = CASES["null_argument"]["tools"]
TRAINING_SEED = 2**24


def one(folder, row, **options):
    (episode,) = lessons(folder, [row], **options)
    return episode


def by_the_template(messages, tools=None):
    """Without the line break behind the last end token, where sampling has stopped."""
    return TOKENIZER.apply_chat_template(messages, tools, return_dict=False)[:-1]


def corrected(**marks):
    messages = chat("Capital of Peru?", "Quito.", "No.", "Lima.")
    messages[1] |= marks
    return {"messages": messages}


def calling(*functions):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": function} for function in functions]}


@pytest.mark.parametrize(
    "row",
    [
        CASES["masked_turn"],
        *(corrected(**{key: value}) for key, value in [("loss_weight", 0.0), ("train", False), ("loss", "FALSE")]),
        *(corrected(**{key: value}) for key, value in [("weight", "0"), ("mask", True), ("masked", 1)]),
        {"messages": [own | {"mask": int(own["content"] == "Lima.")} for own in corrected()["messages"]]},
        {"prompt": chat("Capital of Peru?", "Quito.", "No."), "completion": "Lima."},
        {"messages": chat("Capital of Peru?", "Quito.", "No."), "completion": "Lima."},
        {"prompt": chat("Capital of Peru?", "Quito.", "No."), "chosen": "Lima.", "rejected": "Cusco."},
        {"chosen": corrected()["messages"], "rejected": chat("Capital of Peru?", "Quito.", "No.", "Cusco.")},
        {"messages": [*corrected(weight=0)["messages"], *corrected(weight=0)["messages"][:2]]},
    ],
)
def test_a_masked_turn_is_shown_and_not_learnt(row, tmp_path):
    episode = one(tmp_path, row)
    assert (episode.tokens, learnt(episode)) == (by_the_template(corrected()["messages"]), f"Lima.{END}")
    episode = one(tmp_path, row, format="tags")
    assert "<answer>Quito." in TOKENIZER.decode(episode.tokens) and learnt(episode) == "</think><answer>Lima.</answer>"


def test_a_masked_call_between_learnt_turns(tmp_path):
    made = calling({"name": "stock", "arguments": {"item": "nails"}})
    messages = [*chat("Hi.", "Hello.", "Any nails?"), made | {"weight": 0}, {"role": "tool", "content": "3"}]
    messages.append({"role": "assistant", "content": "Three."})
    episode = one(tmp_path, {"messages": messages, "tools": TOOLS})
    assert (episode.tokens, learnt(episode)) == (by_the_template(messages, TOOLS), f"Hello.{END}Three.{END}")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": chat("Go?", "It is"), "completion": "up"}, "message 3 .* must take turns"),
        (corrected(weight=0.5), "message 2 has the 'weight' 0.5"),
        (corrected(loss_weight=2), "has the 'loss_weight' 2"),
        (corrected(mask=1), "which data sets use both ways"),
        (corrected(content=[{"type": "text", "text": "Quito.", "train": False}]), "only a whole message"),
        (corrected(content=[{"type": "text", "words": "Quito."}]), "must have its words under 'text'"),
        (corrected(content=[{"type": "audio_url", "value": "a.wav"}]), "only text and images"),
        ({"messages": corrected(weight=0)["messages"][:2]}, "No episode .* masked"),
        ({"prompt": "Go?", "completion": "No.", "label": False}, "No episode .* label is false"),
    ],
)
def test_what_cannot_be_learnt_as_written_is_refused(row, message, tmp_path):
    with pytest.raises(UserError, match=message):
        one(tmp_path, row)


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        (["a,TRUE", "b,false"], "a"),
        (["a,1", "b,0", "c,"], "ac"),
        (["a,0", "b,1", "c,2"], "abc"),
        (["a,spam", "b,no"], "ab"),
        (["0,0", "1,1"], "01"),
    ],
)
def test_a_false_label_is_not_learnt_unless_it_names_a_class(cells, kept, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,label\n" + "".join(f"Go?,{own}\n" for own in cells))
    assert sorted(learnt(episode)[0] for episode in lessons(tmp_path, tmp_path / "a.csv")) == list(kept)


@pytest.mark.parametrize("name", ["marker_spelt_out", "null_argument", "prompt_turns_learnt"])
def test_a_row_has_the_tokens_that_the_template_writes(name, tmp_path):
    row = CASES[name]
    messages = [
        own | {"content": own["content"] or ""} for own in row.get("messages") or row["prompt"] + row["completion"]
    ]
    episode = one(tmp_path, row)
    assert episode.tokens == by_the_template(messages, row.get("tools"))
    assert len(episode.turns) == 1


def test_a_call_that_is_spelt_out_takes_a_result_and_no_reply_ends_its_turn(tmp_path):
    messages = [*chat("2 + 3?", call("add", '{"a": 4}')), {"role": "tool", "content": "5"}, *chat("", "5")[1:]]
    tools = [get_json_schema(add)]
    assert one(tmp_path, {"messages": messages, "tools": tools}).tokens == by_the_template(messages, tools)
    episode = one(tmp_path, {"messages": chat("Go?", f"a{END}b")})
    assert learnt(episode) == f"a{END}b{END}" and episode.tokens.count(TOKENIZER.eos_token_id) == 2


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (CASES["result_records"]["messages"][2]["content"], None),
        ([{"type": "hardware", "name": "nails"}], None),
        ([{"type": "text", "text": "nails", "page": 3}], None),
        ([], None),
        ([{"type": "text", "text": "nails"}], "nails"),
    ],
)
def test_a_tools_records_are_shown_whole(result, shown, tmp_path):
    messages = [dict(message) for message in CASES["result_records"]["messages"]]
    messages[2]["content"] = result
    episode = one(tmp_path, {"messages": messages, "tools": TOOLS})
    assert f"tool\n{shown or json.dumps(result)}{END}" in TOKENIZER.decode(episode.tokens)


@pytest.mark.parametrize("through", ["a.parquet", "a.jsonl"])
def test_only_the_nulls_that_arrow_fills_in_are_dropped(through, tmp_path):
    clear = {"name": "clear", "parameters": {"properties": {"shelf": {}}, "required": ["shelf"]}}
    tools = json.dumps([get_json_schema(add), get_json_schema(echo), clear])
    calls = [("add", {"a": 1}), ("add", {"a": 1, "b": 2}), ("echo", {"text": "hi"}), ("clear", {"shelf": None})]
    rows = [{"messages": [*chat("Go."), calling({"name": n, "arguments": a})], "tools": tools} for n, a in calls]
    data = Dataset.from_list(rows)
    (data.to_parquet if through == "a.parquet" else data.to_json)(tmp_path / through)
    expected = sorted(call(name, json.dumps(arguments)) + END for name, arguments in calls)
    assert sorted(map(learnt, lessons(tmp_path, tmp_path / through))) == expected


def test_sharegpt_and_typed_parts_teach_what_plain_messages_do(tmp_path):
    made = {"name": "stock", "arguments": {"item": "nails"}}
    messages = [
        *chat("Nails?", system="Be brief."),
        calling(made),
        {"role": "tool", "content": "3"},
        *chat("", "Yes.")[1:],
    ]
    texts = ["Nails?", json.dumps(made), "3", "Yes."]
    said = [
        {"from": role, "value": text}
        for role, text in zip(["human", "function_call", "observation", "gpt"], texts, strict=True)
    ]
    parts = [
        [{"type": kind, "value": text}] for kind, text in zip(["text", "tool_call", "text", "text"], texts, strict=True)
    ]
    typed = [{"role": own["role"], "content": part} for own, part in zip(messages[1:], parts, strict=True)]
    for row in ({"conversations": said}, {"messages": typed}):
        episode = one(tmp_path, row | {"system": "Be brief.", "tools": json.dumps([TOOLS[0]["function"]])})
        assert episode.tokens == by_the_template(messages, TOOLS)
    assert learnt(one(tmp_path, CASES["senseless_refusal"])) == f"Good day.{END}"


@pytest.mark.parametrize(
    ("name", "replies", "calls"),
    [("glaive_toolcall_en_demo_5.json", 21, 4), ("reason_tool_use_demo_3.jsonl", 9, 7), ("v1_sft_demo_5.jsonl", 5, 0)],
)
def test_llama_factorys_files_load(name, replies, calls, data, tmp_path):
    turns = [turn for episode in lessons(tmp_path, data / "chats" / name) for turn in episode.turns]
    assert (len(turns), sum(len(turn.calls) for turn in turns)) == (replies, calls)
    assert all(bool(turn.thought) == name.startswith("reason") for turn in turns)


@pytest.mark.parametrize(
    "reply",
    [
        "Cut the log at `</think>` and keep the rest.",
        "It ends with </think>\nand that is all.",
        "Write <think>this</think> first.",
        "Like so:\n```\n</think>\n```",
        "Put it in <answer> tags, or `<answer>`.",
    ],
)
@pytest.mark.parametrize("think", [True, False])
def test_a_marker_that_is_only_mentioned_stays_in_its_place(reply, think, tmp_path):
    messages = chat("How?", reply)
    assert one(tmp_path, {"messages": messages}, think=think).tokens == by_the_template(messages)
    episode = one(tmp_path, {"messages": messages}, format="tags", think=think)
    assert learnt(episode) == "</think><answer>" * think + f"{reply}</answer>"
    episode = one(tmp_path, {"messages": chat("How?", f"<think>so</think>{reply}")}, think=think)
    assert learnt(episode) == "<think>so</think>" * think + reply + END


def saved(folder, episodes, without=(), **cells):
    path = folder / "rollouts/train_000001.jsonl"
    path.parent.mkdir(exist_ok=True)
    write_episodes(path, 1, "train", episodes)
    rows = [{key: own for key, own in row.items() if key not in without} | cells for row in read_lines(path)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Insisting:
    def reset(self, *, seed, options):
        return "2 + 3?", {}

    def step(self, action):
        return "Again.", 0.0, action.startswith("5"), False, {"success": action.startswith("5")}


@pytest.mark.parametrize("without", [(), ("cut_off",)])
@pytest.mark.parametrize("reader", ["same", "tags", "other tokenizer"])
def test_a_saved_reply_that_was_cut_off_carries_no_loss(reader, without, tmp_path):
    settings = {"env": {"name": Insisting}, "groups": [TRAINING_SEED], "format": "chat", "max_tokens": 4}
    path = saved(tmp_path, play_chat(["1, 2, 3, 4", f"5{END}"], **settings), without)
    if reader == "other tokenizer":
        (tmp_path / "config.yaml").write_text("{model: {name: a}, env: {name: navigate}, rollout: {max_tokens: 4}}")
        (row,) = read_lines(path)
        path.write_text(json.dumps(row | {"tokens": [token + 1 for token in row["tokens"]]}))
    (episode,) = lessons(tmp_path, path, format="tags" if reader == "tags" else "chat")
    assert learnt(episode) == ("</think><answer>5</answer>" if reader == "tags" else f"5{END}")
    assert "1, 2" in TOKENIZER.decode(episode.tokens)


@pytest.mark.parametrize("reader", ["tags", "chat"])
def test_a_reply_that_was_closed_for_the_model_teaches_its_words_only_as_a_success(reader, tmp_path):
    settings = {"env": {"name": Insisting}, "groups": [TRAINING_SEED], "think_budget": 4, "max_tokens": 7}
    path = saved(tmp_path, play_chat(["1, 2, 3", "5 6 7"], **settings))
    with pytest.raises(UserError, match=r"No episode .* cut off"):
        lessons(tmp_path, path, format=reader)
    (episode,) = lessons(tmp_path, path, format=reader, sft={"only_successes": True})
    assert learnt(episode).removeprefix("<think>") == "1, 25 6"


@pytest.mark.parametrize("without", [(), ("cut_off",)])
def test_an_agents_stop_text_ends_a_reply_and_its_failure_is_never_imitated(without, tmp_path):
    def agent(row, endpoint):
        with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            for options in ({"max_tokens": 2}, {"stop": ["3"]}):
                client.chat.completions.create(model=endpoint.model, messages=chat("Count."), **options)
        return 1

    episodes = play_agent(agent, ScriptedEngine("1, 2, 3, 4"), groups=[TRAINING_SEED])
    (episode,) = lessons(tmp_path, saved(tmp_path, episodes, without))
    assert learnt(episode) == "1, 2, 3"
    with pytest.raises(UserError, match=r"No episode .* agent failed"):
        lessons(tmp_path, saved(tmp_path, episodes, forfeit="agent_failed"))
