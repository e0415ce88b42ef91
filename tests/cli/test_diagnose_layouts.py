"""Other trainers' logs: their layouts, their groups and their tool calls."""

import csv
import json

import pytest

from fastragen.cli.diagnose.information import tokenize
from fastragen.cli.diagnose.logs import Fields, parse
from fastragen.cli.program import main
from fastragen.collapse.reasoning import TAGS
from fastragen.data.rows import Row
from tests.support.helpers import ROOT, read_lines, write_rows
from tests.support.synthetic import byte_tokenizer, random_model

CASES = ROOT / "tests/cases"
TEMPLATE = (CASES / "log_with_tool_calls.jinja").read_text()
ASKED = {"role": "user", "content": "Rain?"}
CALL = {"name": "weather", "arguments": {"town": "Orvale"}}
OPENAI_CALL = {"id": "c", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
WRITTEN_CALL = 'CALL weather {"town": "Orvale"}'


def counts(result):
    return result["rollouts"], result["groups"], result["zero_variance_groups"]


def test_fields_in_any_letter_case(tmp_path, diagnose):
    result = diagnose(CASES / "log_with_capitals.csv")
    assert counts(result) == (4, 2, 2)
    header, _, rows = (CASES / "log_with_capitals.csv").read_text().partition("\n")
    (file := tmp_path / "a.csv").write_text(f"{header.upper()}\n{rows}")
    assert diagnose(file) == result | {"reward_fields": ["REWARD"]}
    assert counts(diagnose(file, "--group", "Response", "--reward", "reward", "--prompt", "Prompt")) == (4, 2, 0)


def test_a_log_saved_as_a_sheet(tmp_path, diagnose):
    text = "Run 7;;\n;;\nq;a;won\nx;b;TRUE\n\nx;c;FALSE\n"
    (file := tmp_path / "a.csv").write_text(text)
    fields = "--prompt", "q", "--reply", "a", "--reward", "won"
    assert diagnose(file, *fields)["reward_variance"] == 0.5
    file.write_text("q;a;won\nx;b;1\nx;c;0.5\nTotal;;1.5\n")
    assert "line 4: this row, 'Total'" in diagnose(file, *fields, status=2)


def test_a_fraction_of_a_step_is_not_rounded(tmp_path, diagnose):
    file = write_rows(tmp_path, [{"input": "a", "output": "b", "score": 1, "step": 1.5}])
    assert "line 1: 'step' must be a whole number" in diagnose(file, status=2)


@pytest.mark.parametrize("name", ["example_id", "Example Id", "taskId", "id"])
def test_tasks_that_share_a_prompt_are_grouped_by_their_id(name, tmp_path, diagnose):
    text = (CASES / "log_with_shared_prompt.jsonl").read_text().replace("example_id", name)
    (tmp_path / "a.jsonl").write_text(text)
    result = diagnose(tmp_path)
    assert (counts(result), len(result["notes"])) == ((9, 3, 3), int(name == "id"))


@pytest.mark.parametrize(
    ("name", "ids"), [("id", range(8)), ("id", [0, 1] * 4), ("example_id", [0] * 8)], ids=["rows", "samples", "sets"]
)
def test_other_ids_leave_a_prompts_group_as_it_is(name, ids, tmp_path, diagnose):
    rows = [{name: own, "prompt": "ab"[n // 4], "response": "c", "reward": n % 2} for n, own in enumerate(ids)]
    result = diagnose(write_rows(tmp_path, rows))
    assert (counts(result), result["notes"]) == ((8, 2, 0), [])


def test_tasks_that_only_their_answers_tell_apart_get_a_note(tmp_path, diagnose):
    file = write_rows(tmp_path, [{"input": "Guess.", "output": "a", "gts": word, "score": 0} for word in "aabb"])
    assert "differ in 'gts'" in diagnose(file)["notes"][0]
    assert diagnose(file, "--group", "gts")["notes"] == []


def test_ms_swifts_lists(tmp_path, diagnose):
    result = diagnose(CASES / "log_with_list_columns.jsonl")
    assert (counts(result), result["steps"], result["reward_mean"]) == ((8, 4, 2), 2, 0.75)
    more = {"Format": [0.5] * 4, "advantages": [0.7, -0.7, 0.0, 0.0], "entropy": [0.1, 0.2, 0.3, 0.4]}
    rows = [row | more for row in read_lines(CASES / "log_with_list_columns.jsonl")]
    write_rows(tmp_path, rows, "completions.jsonl")
    write_rows(tmp_path, [{"loss": 0.1}], "logging.jsonl")
    result = diagnose(tmp_path)
    assert (result["format"], result["reward_fields"], result["notes"]) == ("ms-swift", ["Accuracy", "Format"], [])
    write_rows(tmp_path, [rows[0] | {"Format": [0.0, 2.0, 0.0, 0.0]}], "completions.jsonl")
    assert "does not give the logged advantages" in diagnose(tmp_path)["notes"][0]


@pytest.mark.parametrize(
    "prompts", [{"prompt": "a"}, {"prompt": [ASKED, ASKED]}, {"prompt": [[ASKED]] * 2}, {"messages": [[ASKED]] * 2}]
)
def test_a_row_may_list_the_replies_to_one_prompt(prompts, tmp_path, diagnose):
    result = diagnose(write_rows(tmp_path, [prompts | {"completion": ["b", "c"], "reward": [0, 1]}]))
    assert (counts(result), result["reward_variance"]) == ((2, 1, 0), 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": ["a"]}, "line 1: 'completion' lists 2 replies, so 'prompt' must"),
        ({"reward": 1}, "line 1: 'completion' lists 2 replies, so 'reward' must"),
        ({"reward": [1, "x"]}, "line 1, entry 2: 'reward' must be a number"),
        ({"completion": [5, 6]}, "chat messages must be objects with a role, not [5, 6]"),
    ],
)
def test_lists_that_do_not_fit_are_named(change, message, tmp_path, diagnose):
    row = {"prompt": ["a", "a"], "completion": ["b", "c"], "reward": [0, 1]}
    assert message in diagnose(write_rows(tmp_path, [row | change]), status=2)


def test_a_rollout_that_failed_before_its_first_reply_is_left_out(tmp_path, diagnose):
    rows = [{"prompt": [ASKED], "completion": reply, "reward": 0} for reply in ("a", "[]", [])]
    result = diagnose(write_rows(tmp_path, rows))
    assert (result["rollouts"], "1 episodes failed" in result["notes"][0]) == (2, True)


def as_seen(cells, template=TEMPLATE):
    """The text of each turn's prompt and reasoning."""
    tokenizer = byte_tokenizer(template)
    [(_, rollout)] = parse(Row("a.jsonl", "line 1", cells), Fields())
    return [list(map(tokenizer.decode, tokens)) for tokens in tokenize(rollout.exchanges, tokenizer, TAGS)]


@pytest.mark.parametrize(
    "stored",
    [
        {"tool_calls": [OPENAI_CALL]},
        {"tool_calls": [json.dumps(OPENAI_CALL)], "content": None},
        {"tool_calls": json.dumps([OPENAI_CALL])},
        {"tool_calls": [CALL]},
        {"tool_calls": [{"function": CALL | {"arguments": {"town": "Orvale", "of_another_tool": None}}}]},
        {"function_call": OPENAI_CALL["function"]},
        {"content": [{"type": "tool_use", "id": "c", "name": "weather", "input": CALL["arguments"]}]},
    ],
)
@pytest.mark.parametrize(
    "result",
    [
        {"role": "tool", "content": {"mm": 0}},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": '{"mm": 0}'}]},
    ],
)
def test_tool_calls_give_the_same_tokens_however_they_are_stored(stored, result):
    messages = [ASKED, {"role": "assistant"} | stored, result, {"role": "assistant", "content": "No."}]
    prompts, reasonings = as_seen({"messages": messages})
    assert reasonings == [WRITTEN_CALL, "No."]
    assert prompts[1] == (
        f"<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n{WRITTEN_CALL}<|im_end|>\n"
        '<|im_start|>tool\n{"mm": 0}<|im_end|>\n<|im_start|>assistant\n'
    )


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (TEMPLATE.replace("c.function.arguments | tojson", "'' + c.function.arguments"), WRITTEN_CALL),
        (TEMPLATE.replace("m.tool_calls or []", "[]"), json.dumps(CALL)),
        (TEMPLATE.replace("CALL", "{{ raise_exception('No calls.') }}"), json.dumps(CALL)),
        (TEMPLATE.replace("CALL", "<think>\n\n</think>\n\nCALL"), WRITTEN_CALL),
    ],
    ids=["wants text", "shows no calls", "refuses calls", "thinks"],
)
def test_other_templates_calls(template, reply):
    assert as_seen({"messages": [ASKED, {"role": "assistant", "tool_calls": [CALL]}]}, template)[1] == [reply]


def test_where_other_replies_reason_a_call_is_no_reasoning():
    replies = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "assistant", "content": "<think>dry</think>No."}]
    template = TEMPLATE + "{{ '<think>' if add_generation_prompt }}"
    assert as_seen({"prompt": [ASKED], "completion": replies}, template)[1] == ["", "dry"]


@pytest.mark.parametrize(
    ("cells", "start"),
    [
        ({"info": {"oai_tools": [{"type": "function", "function": {"name": "weather"}}]}}, "weather<"),
        ({"tool_defs": [{"name": "weather", "parameters": {}}]}, "weather<"),
        ({"tools": ["weather"]}, "<"),
    ],
)
def test_logged_tools_are_part_of_the_prompt(cells, start):
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + TEMPLATE
    assert as_seen(cells | {"prompt": [ASKED], "completion": "No."}, template)[0][0].startswith(start)


def test_json_in_a_prompt_or_a_reply_is_not_taken_for_messages():
    cells = {"input": '{"role": "user"}', "output": '[{"role": "nurse", "content": "a"}]'}
    assert as_seen(cells) == [[cells["input"]], [cells["output"]]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    random_model().save_pretrained(folder)
    byte_tokenizer(TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr("fastragen.cli.diagnose.information._RESAMPLES", 5)


def test_every_turn_of_a_log_with_calls_is_measured_alike_in_csv(model, few_resamples, tmp_path, diagnose):
    rows = read_lines(CASES / "log_with_tool_calls.jsonl")
    result = diagnose(CASES / "log_with_tool_calls.jsonl", "--turns", "all", "--model", model)
    assert (result["samples"], result["empty_reasoning"]) == (len(rows), 0)
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert diagnose(tmp_path, "--turns", "all", "--model", model) == result


def test_verifiers_real_logs(data, model, few_resamples, diagnose):
    result = diagnose(data / "rollouts/wordle.jsonl")
    assert (result["format"], counts(result), result["notes"]) == ("verifiers", (15, 5, 0), [])
    result = diagnose(data / "rollouts/tool_test.jsonl", "--turns", "all", "--model", model)
    assert (result["groups"], result["samples"], result["empty_reasoning"]) == (5, 15, 0)


@pytest.mark.parametrize(
    ("rewards", "sentence"),
    [((0, 1, 0, 1), "Rewards vary within every group"), ((0, 1, 1, 1), "give no learning signal: 1 of 2")],
)
def test_the_summary_says_which_groups_can_be_learned_from(rewards, sentence, tmp_path, capsys):
    rows = [{"input": prompt, "output": "c", "score": reward} for prompt, reward in zip("aabb", rewards, strict=True)]
    assert main(["diagnose", write_rows(tmp_path, rows)]) == 0
    assert sentence in capsys.readouterr().out
