import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from fastragen.data import files
from fastragen.data.tables import read_table
from fastragen.data.text import read_text
from fastragen.envs.math.task import Math
from fastragen.errors import UserError
from tests.support.helpers import write_rows
from tests.support.rows import ROWS

LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter):
    writer = csv.DictWriter(text := io.StringIO(), ["question", "answer"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def read_rows(*arguments, **options):
    return [row.cells for row in read_table(*arguments, **options).rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("a.json", json.dumps(ROWS, indent=1).encode("utf-16")),
        ("a.json", LINES.encode()),
        ("a.jsonl", LINES.replace("\n", "\n\ufeff").encode()),
        ("a.jsonl.gz", LINES.encode()),
        ("a.csv", ("sep=^\n" + as_csv("^")).encode()),
        ("a.jsonl", json.dumps(ROWS).encode()),
        ("a.jsonl", "".join(json.dumps(row, indent=1) + "\n" for row in ROWS).encode()),
        ("a.jsonl", LINES.replace("\n", "", 1).encode()),
        ("a.jsonl", gzip.compress(LINES.encode("utf-16"))),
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
        ("a.jsonl", b'{"question": "a", "answer": "1"}\n{"question": "b"}', "line 2: 'answer'"),
        ("a.jsonl", b'{"question": "a", "answer": "so #### "}', "no result"),
        ("a.jsonl", b'{"q": "a", "answer": "1"}', "env.question_column to one of: q, answer"),
        ("a.jsonl", b'{"question": "a", "answer": "1"}', "used for validation"),
        ("a.csv", b"question,answer\na,#DIV/0!", "line 2: there is no result"),
        ("a.csv", b"question,answer\na,NaN", "line 2: there is no result"),
        ("a.json", b"[1]", "named columns"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:50], "Cannot read"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:20] + bytes(range(200)), "Cannot read"),
        ("a.json", b'[\n{"question": "a"},\n{"question" "b"}\n]', "line 3, is not valid JSON"),
        ("a.csv", b"question,answer\nA, B,1\n", "line 2, has 3 cells.*holds ','"),
        ("a.csv", b'question,answer\n"A,1\nB,2\n', "not valid CSV"),
        ("a.csv", "question,answer\nZoë,1\n".encode("cp1252"), "UTF-8"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.jsonl", b'\r\n{"question": "a", "answer": "1"}\r\n\r\n{"question": "b"}', "a.jsonl, line 4: 'answer'"),
        ("a.json", b'[\n{"question": "a",\n "answer": "1"},\n{"question": "b"}\n]', "a.json, row 2: 'answer'"),
        ("a.json", b'[{"question": "a", "answer": "1"},', "line 1, is not valid JSON"),
        ("a.csv", b'sep=;\nquestion;answer\n"two\nlines";1\n\nb;\n', "a.csv, line 6: 'answer'"),
        ("a.jsonl", b'{"question": ' + b"[" * 10**6, "line 1, is nested too deeply"),
        ("a.csv", b"question,answer\n" + b"x" * 10**6 + b",1", "line 2: 'question' has 1,000,000 characters"),
        ("a.xlsx", b"PK", "format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        Math(str(tmp_path / name))


def test_a_few_bad_rows_among_many_are_left_out_only_on_request(tmp_path, caplog):
    good = [{"query": f"{n}?", "response": f"The answer is: {n}"} for n in range(198)]
    bad = [{"query": "", "response": "The answer is: 1"}, {"query": "?", "response": "The answer is: "}]
    with pytest.raises(UserError, match=r"(?s)line 199: 'query'.*skip_bad_rows=true to leave out 2"):
        Math(write_rows(tmp_path, good + bad))
    env = Math(write_rows(tmp_path, good + bad), skip_bad_rows=True)
    assert len(env.train + env.val) == 198
    assert "rows.jsonl, line 199: 'query'" in caplog.text
    with pytest.raises(UserError, match="line 198: 'query'"):
        Math(write_rows(tmp_path, good[1:] + bad, "fewer.jsonl"), skip_bad_rows=True)


def test_numbers_and_headers_as_spreadsheets_save_them(tmp_path):
    (tmp_path / "a.csv").write_text(' Question ;ANSWER\nTen hundreds?;"1,000"\nA thousand?;1000.0\n', "utf-8-sig")
    env = Math(str(tmp_path / "a.csv"))
    for split in ("train", "val"):
        env.reset(seed=0, options={"split": split})
        assert [env.step(answer)[1] for answer in ("1", "1000")] == [0, 0.5]


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(UserError, match="limit of 2,048 MiB"):
        read_table(str(tmp_path / "a.jsonl"))
    (tmp_path / "a.gz").write_bytes(gzip.compress(b" " * 2**21))
    with pytest.raises(UserError, match="limit of 1 MiB"):
        read_text(tmp_path / "a.gz", limit=2**20)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_log_may_end_within_a_line_but_not_within_a_list(name, tmp_path, caplog):
    path = tmp_path / name
    path.write_bytes((LINES + '{"question": "é').encode()[:-1])
    assert [row.cells for row in files.read_rows(path, is_log=True)] == ROWS
    assert "line 21" in caplog.text
    path.write_text(json.dumps(ROWS)[:-9])
    with pytest.raises(UserError, match="line 1, is not valid JSON"):
        list(files.read_rows(path, is_log=True))


def test_only_a_line_that_is_cut_off_is_left_out_and_only_of_a_log(tmp_path):
    path = tmp_path / "a.jsonl"
    for end in ('{"question": "a", "ans', '{"question": "a", "ans\n', '{"question": tr'):
        path.write_text(LINES + end)
        assert [row.cells for row in files.read_rows(path, is_log=True)] == ROWS
        with pytest.raises(UserError, match=r"line 21, is not valid JSON.*seems cut off"):
            read_table(str(path))
    path.write_text(LINES + '{"question": "a" "answer": "1"}\n')
    with pytest.raises(UserError, match="line 21, is not valid JSON"):
        list(files.read_rows(path, is_log=True))


def test_only_a_list_may_pass_a_logs_limit_for_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr("fastragen.data.text.LONGEST_LINE", 50)
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps(ROWS))
    assert [row.cells for row in files.read_rows(path, is_log=True)] == ROWS
    path.write_text(json.dumps(ROWS[0]))
    with pytest.raises(UserError, match="line 1, is longer than the limit"):
        list(files.read_rows(path, is_log=True))
