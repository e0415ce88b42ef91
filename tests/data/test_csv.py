"""CSV and TSV files as people save them."""

import csv
import json
import random

import pytest

from fastragen.data.tables import read_table
from fastragen.envs.countdown import Countdown
from fastragen.envs.math import Math
from fastragen.errors import UserError
from tests.support.helpers import ROOT

CASES = ROOT / "tests/cases"
TABLE = "id,question,answer\n1,One?,1\n2,Two?,2\n"


@pytest.fixture
def read(tmp_path):
    def pairs(text, name="a.csv", **options):
        (tmp_path / name).write_text(text)
        table = read_table(str(tmp_path / name), **options)
        return table.each(lambda row: (row.cells["question"], row.cells.get("answer")))

    return pairs


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "above",
    [
        "Spring set,,\n,,\n",
        "# Exported: 2024-01-31\n# Source: a | b | c; d\n",
        "Details,,Values\n",
        "Exported,2024-01-31,by Ann\n",
        "Question,version 2\n",
        '"Spring" set\n\n',
        '"A title\non two lines"\n',
    ],
)
def test_text_above_the_header_is_left_out_with_a_notice(above, delimiter, read, caplog):
    assert read((above + TABLE).replace(",", delimiter)) == [("One?", "1"), ("Two?", "2")]
    assert f"column names on line {len(above.splitlines()) + 1}." in caplog.text


def test_the_header_is_found_by_a_tasks_usual_names_or_by_those_that_the_user_chose(tmp_path):
    env = Math(str(CASES / "title_above_header.csv"))
    assert sorted(problem.answer for problem in env.train + env.val) == ["4", "5", "7"]
    (tmp_path / "a.csv").write_text("Set 1, spring\nZahlen;Ziel\n1 2;3\n2 2;4\n")
    env = Countdown(str(tmp_path / "a.csv"), numbers_column="zahlen", target_column="ziel")
    assert sorted(env.train + env.val) == [((1, 2), 3), ((2, 2), 4)]


@pytest.mark.parametrize(
    "text",
    [
        ",question,answer\n0,One?,1\n1,Two?,2\n",
        "question;answer;notes (a, b, c, d)\nOne?;1;\nTwo?;2;\n",
        '"Item\nnumber",question,answer\n1,One?,1\n2,Two?,2\n',
        'question,answer,a,b\nOne?,1,text,input\nTwo?,2,"x\n| input | output | score |\ny",\n',
        'question,answer\nOne?,1\n\ufeff"Question","Answer"\nTwo?,2\n',
        "\n" * 200 + TABLE + ",,\n  \n",
    ],
    ids=["pandas", "commas in a name", "wrapped name", "names among the rows", "joined files", "blank rows"],
)
def test_a_header_on_top_is_taken_without_a_notice(text, read, caplog):
    assert read(text) == [("One?", "1"), ("Two?", "2")]
    assert not caplog.text


def test_one_column_with_commas_is_clear_in_a_tsv_file_only(read):
    text = "question\nOne, two?\nA; b | c, d?\n"
    assert read(text, "a.tsv") == [("One, two?", None), ("A; b | c, d?", None)]
    with pytest.raises(UserError, match="line 2, has 2 cells under the 1 of the header on line 1"):
        read(text)


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_quotes_that_cannot_enclose_a_cell_are_text(name, delimiter, read):
    rows = read((CASES / "starts_with_quote.tsv").read_text().replace("\t", delimiter), name)
    assert rows == [('"To be or not to be" is by whom?', "Shakespeare"), ("Two plus two?", "4"), ("Three?", "3")]


def test_a_tsv_file_without_quoting_keeps_every_quote(read):
    rows = [('"Open', '"Hamlet"'), ('5" nail', "1"), ('"Open again', "2")]
    assert read("question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in rows), "a.tsv") == rows


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_two_stray_quotes_never_join_rows_silently(name, delimiter, read, caplog):
    text = (CASES / "stray_quotes.tsv").read_text().replace("\t", delimiter)
    with pytest.raises(UserError, match="line 2, opens a quote that closes on line 4"):
        read(text, name)
    assert len(read(f'{text}"A{delimiter}b"{delimiter}1\n', name)) == 4  # this file does enclose cells in quotes
    assert "line 2, opens a quote that closes on line 4, so these lines are read as one row" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'question,answer\nOne?,1\n"Say "hi" now",1\n'),
        ("a.csv", 'question,answer\nOne?,1\n"One, two" or three?\n'),
        ("a.tsv", 'question\tanswer\n"Say ""hi"""\t1\n"To be" is by?\t2\n'),
        ("a.tsv", 'question\tanswer\nOne?\t1\n"Cut off\nin the mid'),
    ],
)
def test_quotes_that_fit_neither_reading_are_named(name, text, read):
    with pytest.raises(UserError, match=r"line 3, is not valid CSV.*double it"):
        read(text, name)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_the_csv_module_writes_is_read_back(delimiter, tmp_path):
    rng = random.Random(0)
    pieces = ["a", "1", " ", '"', "\n", *",;\t|"]
    for _ in range(30):
        rows = [["x" + "".join(rng.choices(pieces, k=6)) + "y" for _ in range(2)] for _ in range(5)]
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([["question", "answer"], *rows])
        assert [list(row.cells.values()) for row in read_table(str(tmp_path / "a.csv")).rows] == rows


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("source", ["gsm8k/test.jsonl", "mbpp/mbpp.jsonl"])
def test_real_data_saved_as_a_sheet_is_read_back_without_a_notice(source, delimiter, data, tmp_path, caplog):
    records = [json.loads(line) for line in (data / source).read_text().splitlines()]
    rows = [[cell.replace("\r", "").strip() for cell in list(record.values())[:2]] for record in records]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["question", "answer"], *rows])
    assert [list(row.cells.values()) for row in read_table(str(tmp_path / "a.csv")).rows] == rows
    assert not caplog.text


@pytest.mark.parametrize(
    "below", ["Total,,12", ",TOTAL:,3", 'Grand total,3,"1,261.5"', "Average,,=AVERAGE(C2:C3)", "Subtotal,,3\n3,Six?,6"]
)
def test_a_summary_row_is_named(below, read):
    with pytest.raises(UserError, match=r"line 4: this row, .* seems to sum up the others"):
        read(TABLE + below)


def test_a_summary_row_may_be_skipped_as_a_bad_one(read, caplog):
    rows = "".join(f"{n}?,{n}\n" for n in range(100))
    assert len(read(f"question,answer\n{rows}Total,4950\n", skip_bad_rows=True)) == 100
    assert "line 102" in caplog.text


def test_joined_files_may_have_their_columns_in_another_order(read):
    assert read("question,answer\n1+1?,2\nAnswer,Question\n4,2+2?\n") == [("1+1?", "2"), ("2+2?", "4")]


def test_a_total_may_say_what_it_counts(read):
    with pytest.raises(UserError, match="'Total questions', seems to sum up"):
        read("question,answer\n1+1?,2\nTotal questions,1\n")


def test_a_question_may_be_a_summarys_word(read):
    assert read("question,answer\ntotal,5\nmean,unkind\n") == [("total", "5"), ("mean", "unkind")]


@pytest.mark.parametrize("above", ["Trips,,\n,,\n", "Details,Values,\n", "Trips\n"])
def test_a_title_is_not_taken_for_a_header_of_unknown_names(read, above):
    with pytest.raises(UserError, match=r"(?i)line 1.* remove any \w+ above the names"):
        read(above + "city,budget,goal\nBern,12,rest\n")


@pytest.mark.parametrize("text", [",city,goal\n0,Bern,rest\n", "city,goal,\nBern,rest,\n"])
def test_unknown_names_may_have_an_index_or_a_trailing_delimiter_beside_them(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    (row,) = read_table(str(tmp_path / "a.csv")).rows
    assert (row.cells["city"], row.cells["goal"]) == ("Bern", "rest")
