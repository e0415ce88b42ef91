"""Columns in any letter case, nested ones, and lists stored as text."""

import csv
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from fastragen.data.cells import Cells, unpacked
from fastragen.data.tables import read_table
from fastragen.envs.countdown import Countdown
from fastragen.envs.math.task import Math
from fastragen.errors import UserError
from tests.support.helpers import write_rows

NESTED = [
    {"prompt": [{"role": "user", "content": f"{n} + 1?"}], "reward_model": {"ground_truth": n + 1, "nums": [n, 1]}}
    for n in range(3)
]


def test_an_exact_name_comes_first():
    cells = Cells({"Answer": 1, "answer": 2, "a.b": 3, "a": {"b": 4, "C": [5, None]}})
    assert [cells[name] for name in ("Answer", "answer", "a.b", "A.c.0", "a.c.-1")] == [1, 2, 3, 5, None]
    assert [name in cells for name in ("a.c.1", "a.c.2", "a.b.c", "b", 0)] == [True, False, False, False, False]
    with pytest.raises(KeyError, match=r"a\.d"):
        cells["a.d"]


@pytest.mark.parametrize(
    ("text", "value"),
    [('["a", null]', ["a", None]), ("{'a': [True, \"it's\"]}", {"a": [True, "it's"]})]
    + [(text, text) for text in ("['a' 'b']", "{1, 2}", "[see above]", "12", "[" * 10**4)],
    ids=lambda value: str(value)[:12],
)
def test_only_json_and_what_python_prints_is_unpacked(text, value):
    assert unpacked(text) == value


@pytest.mark.parametrize("form", ["jsonl", "parquet", "JSON in CSV", "pandas' CSV"])
def test_nested_columns_serve_any_task(form, tmp_path):
    if form == "jsonl":
        path = write_rows(tmp_path, NESTED)
    elif form == "parquet":
        parquet.write_table(pa.Table.from_pylist(NESTED), path := tmp_path / "a.parquet")
    else:
        as_text = json.dumps if form == "JSON in CSV" else repr
        with (path := tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([NESTED[0], *(map(as_text, row.values()) for row in NESTED)])
    question = "prompt.0.content"
    env = Math(str(path), question_column=question, answer_column="reward_model.ground_truth", family_column=question)
    assert sorted((p.question, p.answer) for p in env.train + env.val) == [(f"{n} + 1?", f"{n + 1}") for n in range(3)]
    env = Countdown(str(path), numbers_column="reward_model.nums", target_column="Reward_Model.ground_truth")
    assert sorted(env.train + env.val) == [((n, 1), n + 1) for n in range(3)]


def test_messages_point_to_nested_columns(tmp_path):
    path = write_rows(tmp_path, NESTED)
    with pytest.raises(UserError, match=r"one of: prompt, reward_model, reward_model\.ground_truth"):
        Math(path, question_column="prompt", answer_column="reward_model.answer")
    with pytest.raises(UserError, match=r"line 1: .* as in reward_model\.ground_truth"):
        Math(path, question_column="prompt.0.content", answer_column="reward_model")


def test_verls_gsm8k_gives_gsm8ks_results(data):
    options = {"question_column": "extra_info.question", "answer_column": "reward_model.ground_truth"}
    nested, flat = (
        {problem.question: problem.answer.replace(",", "") for problem in env.train + env.val}
        for env in (Math(str(data / "verl/gsm8k_test.parquet"), **options), Math(str(data / "gsm8k/test.jsonl")))
    )
    assert (len(nested), nested) == (1319, flat)


def test_rows_may_differ_in_letter_case_and_blank_ones_are_left_out(tmp_path):
    rows = [{"question": "a"}, {"question": None, "answer": float("nan"), "notes": " "}, {}, {"QUESTION ": "b"}]
    table = read_table(write_rows(tmp_path, rows))
    assert table.each(lambda row: row.text(table.find("question"))) == ["a", "b"]
