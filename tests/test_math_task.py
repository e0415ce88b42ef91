import csv
import gzip
import io
import json
import threading

import pyarrow as pa
import pytest
from pyarrow import parquet

from fastragen.envs.data import read_rows
from fastragen.envs.math import Math
from fastragen.errors import UserError
from tests.helpers import read_lines

ROWS = [
    {"question": f'Zoë\u2028says, "{n};\n{n}". What is {n} + 1?', "answer": f"Add.\n#### {n + 1}"} for n in range(20)
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter):
    writer = csv.DictWriter(text := io.StringIO(), ["question", "answer"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def write(folder, rows, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("a.json", json.dumps(ROWS, indent=1).encode("utf-16")),
        ("a.json", LINES.encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.csv", (as_csv(",") + ",\r\n").encode("utf-8-sig")),
        ("a.csv", as_csv(";").encode()),
        ("a.csv", ("sep=;\r\n" + as_csv(";")).encode()),
        ("a.tsv", as_csv("\t").encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_formats(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read_rows(str(tmp_path / name)) == ROWS


def test_parquet_and_the_datasets_library(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "train.parquet")
    parquet.write_table(pa.Table.from_pylist(ROWS[:2]), tmp_path / "test.parquet")
    assert read_rows(str(tmp_path / "train.parquet")) == ROWS
    assert read_rows(str(tmp_path), split="test") == ROWS[:2]
    with pytest.raises(UserError, match=r"env\.split"):
        read_rows(str(tmp_path), split="dev")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", b'{"question": "a", "answer": "1"}\n{"question":', "line 2"),
        ("a.jsonl", b'{"question": "a", "answer": "1"}\n{"question": "b"}', "row 2: 'answer'"),
        ("a.jsonl", b'{"question": "a", "answer": "so #### "}', "no result"),
        ("a.jsonl", b'{"q": "a", "answer": "1"}', "env.question_column to one of: q, answer"),
        ("a.jsonl", b'{"question": "a", "answer": "1"}', "used for validation"),
        ("a.json", b"[1]", "named columns"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:50], "Cannot read"),
        ("a.csv", b"question,answer\nA, B,1\n", "line 2, has 3 cells"),
        ("a.csv", b'question,answer\n"A,1\nB,2\n', "not valid CSV"),
        ("a.csv", "question,answer\nZoë,1\n".encode("cp1252"), "UTF-8"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.xlsx", b"PK", "format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        Math(str(tmp_path / name))


def judge(tmp_path, solution):
    env = Math(write(tmp_path, [{"question": question, "answer": solution} for question in "ab"]))
    env.reset(seed=0, options={"split": "train"})
    return env


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (
            "9 * 2 = 18\n#### 18",
            ["18", "$18", "18.0", "18 dollars", "It is 18.", r"\boxed{18}", "36/2"],
            ["9", "180", "", "?"],
        ),
        ("#### 1,080", ["1080", "1,080"], ["1", "80"]),
        (r"So. The answer is: \frac{1}{2}", ["1/2", "0.5", r"$\frac12$"], ["1", "2"]),
        (r"First 3, so $\boxed{2\sqrt{2}}$.", [r"\sqrt{8}"], ["2", "3"]),
        (0.00001, ["0.00001"], ["1"]),
        ("1e-05", ["0.00001", "1E-5"], ["e - 5"]),
        ("1\u00a0234", ["1234", "1 234", "**1,234**", "€1234"], ["235", "234"]),
        ("#### Step 1\nSo $\\boxed{4}$.\n#### Check 4 - 2 = 2", ["4"], ["2"]),
        ("The answer is: 7\nCheck: 7 + 1 = 8", ["7"], ["8"]),
        ("east", ["East.", r"\text{east}"], ["seat"]),
        (-7, ["-7"], ["7"]),
    ],
)
def test_answers_are_compared_as_mathematics(solution, right, wrong, tmp_path):
    env = judge(tmp_path, solution)
    assert [answer for answer in right + wrong if env.step(answer)[4]["success"]] == right


def test_a_decimal_comma_is_pointed_out(tmp_path, caplog):
    judge(tmp_path, "1,25")
    assert "such as '1,25' in row 1" in caplog.text


def test_each_retry_halves_the_reward_on_any_thread(tmp_path):
    env, results = judge(tmp_path, "4"), []
    thread = threading.Thread(target=lambda: results.extend(env.step(answer)[1:3] for answer in "124"))
    thread.start()
    thread.join()
    assert results == [(0, False), (0, False), (0.25, True)]


def questions(env, split, seeds):
    return [env.reset(seed=seed, options={"split": split})[0] for seed in seeds]


def test_rephrasings_stay_on_one_side_and_an_epoch_has_no_repeats(tmp_path):
    rows = [
        {"query": f"{n} {way}", "response": "The answer is: 1", "original_question": str(n)}
        for n in range(20)
        for way in "abc"
    ]
    env = Math(write(tmp_path, rows))
    train, val = questions(env, "train", range(1000, 1054)), questions(env, "val", range(6))
    assert sorted(train + val) == sorted(row["query"] for row in rows)
    assert not {text.split()[0] for text in train} & {text.split()[0] for text in val}
    assert Math(write(tmp_path, rows)).train is env.train


def test_validation_rows_are_taken_out_of_training(tmp_path):
    env = Math(write(tmp_path, ROWS), write(tmp_path, ROWS[:5], "val.jsonl"))
    assert (len(env.train), len(env.val)) == (15, 5)


def test_every_gsm8k_answer_is_recognized(data):
    rows = read_lines(data / "gsm8k/test.jsonl")
    numbers = {row["question"].strip(): int(row["answer"].split("#### ")[1].replace(",", "")) for row in rows}
    env = Math(str(data / "gsm8k/train_1000.jsonl"), str(data / "gsm8k/test.jsonl"))
    for seed in range(len(rows)):
        number = numbers[env.reset(seed=seed, options={"split": "val"})[0]]
        assert [env.step(str(answer))[1] for answer in (number + 1, number)] == [0, 0.5]
