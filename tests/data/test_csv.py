"""CSV and TSV files as people save them."""

import csv
import json
import random

import pytest

from fastragen.data.tables import read_table
from fastragen.envs.countdown import Countdown
from fastragen.envs.math.task import Math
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
        "Exported,2024-01-31\nBy,Ann\n\n",
        '"Spring set, week 1, draft",,\n',
        "Question,version 2\n",
        "Spring set, week 1, draft\n\n",
        '"Spring" set\n\n',
        '"A title\non two lines"\n',
    ],
)
def test_text_above_the_header_is_left_out_with_a_notice(above, delimiter, read, caplog):
    assert read((above + TABLE).replace(",", delimiter)) == [("One?", "1"), ("Two?", "2")]
    assert f"column names on line {len(above.splitlines()) + 1}." in caplog.text


def test_the_header_is_found_whatever_its_names_are(tmp_path):
    env = Math(str(CASES / "title_above_header.csv"))
    assert sorted(problem.answer for problem in env.train + env.val) == ["4", "5", "7"]
    (tmp_path / "a.csv").write_text("Set 1, spring\nZahlen;Ziel\n1 2;3\n2 2;4\n")
    env = Countdown(str(tmp_path / "a.csv"), numbers_column="zahlen", target_column="ziel")
    assert sorted(env.train + env.val) == [((1, 2), 3), ((2, 2), 4)]


@pytest.mark.parametrize("name", ["keyword_in_a_row.csv", "row_named_count.csv"])
def test_words_in_a_row_do_not_make_it_a_header_or_a_footer(name, caplog):
    with (CASES / name).open() as file:
        assert read_table(str(CASES / name)).each(lambda row: row.cells) == list(csv.DictReader(file))
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("Exported,2024-01-31,by Ann\n" + TABLE, 1),
        ("Spring set\nquestion\nOne?\nTwo?\n", 1),
        ("question,answer\nred, green,colours\ncat, dog,pets\n", 2),
    ],
    ids=["a title as wide as the table", "a title above one column", "a header narrower than the rows"],
)
def test_where_shape_cannot_tell_a_title_from_a_header_the_line_and_the_fix_are_named(text, line, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=f"Line {line} is taken as the header.*Remove any title.*quote any text"):
        Math(str(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("question,answer\nOne, two,3\nTwo, three,5\nSix,6\n", 2),
        ("question\nOne, two?\nThree, four?\n", 2),
        ("question,answer\n" + "Up,down\n" * 20 + "red, green,colours\ncat, dog,pets\n", 22),
        ("question,answer,\nOne?,1,\nOne, two?,3,\n", 3),
    ],
)
def test_commas_that_are_not_quoted_never_move_the_header(text, line, read):
    with pytest.raises(UserError, match=f"line {line}, has . cells under the . of the header on line 1.*holds ','"):
        read(text)


@pytest.mark.parametrize(
    ("above", "name"),
    [("", "price"), ("", "price, EUR"), ("Prices, spring\n", "price"), ("Prices;\n;\n", "a, b"), ("sep=;\n", "a, b")],
)
def test_decimal_commas_are_no_delimiters(above, name, tmp_path):
    (tmp_path / "a.csv").write_text(f"{above}item;{name}\ntea;1,5\nbun;2,25\n", "utf-16")
    rows = [row.cells for row in read_table(str(tmp_path / "a.csv")).rows]
    assert rows == [{"item": "tea", name: "1,5"}, {"item": "bun", name: "2,25"}]


def test_a_table_within_a_long_cell_does_not_choose_the_delimiter(read):
    cell = "Add these.\na,b,c\n" + "1,2,3\n" * 50_000 + "Thanks"
    assert read(f'question;answer\n"{cell}";1\nTwo?;2\n') == [(cell, "1"), ("Two?", "2")]


@pytest.mark.parametrize(
    "text",
    [
        ",question,answer\n0,One?,1\n1,Two?,2\n",
        "question;answer;notes (a, b, c, d)\nOne?;1;\nTwo?;2;\n",
        '"Item\nnumber",question,answer\n1,One?,1\n2,Two?,2\n',
        'question,answer,a,b\nOne?,1,text,input\nTwo?,2,"x\n| input | output | score |\ny",\n',
        'question,answer\nOne?,1\n\ufeff"Question","Answer"\nTwo?,2\n',
        "\n" * 200 + TABLE + ",,\n  \n",
        "question,answer\r\r\nOne?,1\r\r\nTwo?,2\r\r\n",
        "question,answer,\nOne?,1,\nTwo?,2,too easy\n",
        "question;answer;hint\nOne?;1\nTwo?;2\n",
    ],
)
def test_a_header_on_top_is_taken_without_a_notice(text, read, caplog):
    assert read(text) == [("One?", "1"), ("Two?", "2")]
    assert not caplog.text


def test_one_column_with_commas_is_clear_in_a_tsv_file_only(read):
    text = "question\nOne, two\nA; b | c, d?\n"
    assert read(text, "a.tsv") == [("One, two", None), ("A; b | c, d?", None)]
    with pytest.raises(UserError, match="line 3, has 2 cells under the 1 of the header on line 1"):
        read("question\nOne\nA, b\n")


def test_a_blank_row_sets_a_title_off_from_one_column(read):
    for text in ("Spring set\n\nquestion\nOne\nTwo\n", "question\n\nOne\nTwo\n"):
        assert read(text) == [("One", None), ("Two", None)]


def test_one_column_may_hold_other_delimiters_and_line_breaks(read, caplog):
    cells = ["Find |x|.", "A; b", "Two\nlines", "Find |y|?"]
    assert read('question\nFind |x|.\nA; b\n"Two\nlines"\nFind |y|?\n') == [(cell, None) for cell in cells]
    assert not caplog.text


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_quotes_that_cannot_enclose_a_cell_are_text(name, delimiter, read):
    rows = read((CASES / "starts_with_quote.tsv").read_text().replace("\t", delimiter), name)
    assert rows == [('"To be or not to be" is by whom?', "Shakespeare"), ("Two plus two?", "4"), ("Three?", "3")]


def test_a_tsv_file_without_quoting_keeps_every_quote(read):
    rows = [('"Open', '"Hamlet"'), ('5" nail', "1"), ('"Open again', "2")]
    assert read("question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in rows), "a.tsv") == rows


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_two_stray_quotes_never_join_rows(name, delimiter, read):
    text = (CASES / "stray_quotes.tsv").read_text().replace("\t", delimiter)
    for below in ("", f'"A{delimiter}b"{delimiter}1\n'):
        with pytest.raises(UserError, match="line 2, opens a quote that closes on line 4"):
            read(text + below, name)
    with pytest.raises(UserError, match="line 2, opens a quote that closes on line 3"):
        read(text.replace(f"Two plus two?{delimiter}4\n", ""), name)


def test_a_cell_of_two_lines_may_hold_a_delimiter_in_a_file_that_quotes(read, caplog):
    text = 'question,answer\n"It costs 1,000.\nIs that much?",no\n"One, two?",3\n'
    assert read(text) == [("It costs 1,000.\nIs that much?", "no"), ("One, two?", "3")]
    assert not caplog.text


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


@pytest.mark.parametrize("below", ["Total,,3", "Yhteensä,,3.0", "2 rows,,3"])
def test_a_last_row_with_sums_and_a_gap_is_named_whatever_its_label(below, read):
    with pytest.raises(UserError, match=r"line 4: this row, .* seems to sum up the others"):
        read(TABLE + below)


@pytest.mark.parametrize("below", ["Average,,=AVERAGE(C2:C3)", "Subtotal,,3\n3,Six?,6", "Source: the spring exam"])
def test_a_row_without_a_question_is_named(below, tmp_path):
    (tmp_path / "a.csv").write_text(TABLE + below)
    with pytest.raises(UserError, match=r"line 4: '(question|answer)' "):
        Math(str(tmp_path / "a.csv"))


def test_a_footer_may_be_skipped_as_a_bad_row(read, caplog):
    rows = "".join(f"{n}?,{n},1\n" for n in range(100))
    assert len(read(f"question,answer,points\n{rows}Total,,100\n", skip_bad_rows=True)) == 100
    assert "line 102" in caplog.text


def test_a_whole_row_is_a_row_even_if_it_holds_the_sums(read, caplog):
    assert read("question,answer\na,1\nb,2\nTotal,3\n")[-1] == ("Total", "3")
    assert not caplog.text
    assert read("question,answer\na,1\nb,2\nc,4\nTotal,7\n")[-1] == ("Total", "7")
    assert "line 5, sums up the rows above it" in caplog.text


def test_a_last_row_may_equal_the_sums_and_leave_out_what_other_rows_do(read):
    assert read("question,answer,hint\nOne?,1,Count\nTwo?,2,\nThree?,3,\n")[-1] == ("Three?", "3")


def test_a_row_of_units_is_named(read):
    with pytest.raises(UserError, match="line 2: this row has only text above columns of numbers"):
        read("question,answer\n,cm\nOne?,1\nTwo?,2\n")
    assert len(read("question,answer\nWhere?,Bern\nOne?,1\nTwo?,2\n")) == 3


def test_joined_files_may_have_their_columns_in_another_order(read):
    assert read("question,answer\n1+1?,2\nAnswer,Question\n4,2+2?\n") == [("1+1?", "2"), ("2+2?", "4")]


@pytest.mark.parametrize("above", ["Trips,,\n,,\n", "Details,Values,\n", "Trips\n", "# Trips, by day, in euros\n"])
def test_a_title_above_unknown_names_is_left_out(above, tmp_path):
    (tmp_path / "a.csv").write_text(above + "city,budget,goal\nBern,12,rest\n")
    (row,) = read_table(str(tmp_path / "a.csv")).rows
    assert row.cells == {"city": "Bern", "budget": "12", "goal": "rest"}


@pytest.mark.parametrize("text", [",city,goal\n0,Bern,rest\n", "city,goal,\nBern,rest,\n"])
def test_unknown_names_may_have_an_index_or_a_trailing_delimiter_beside_them(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    (row,) = read_table(str(tmp_path / "a.csv")).rows
    assert (row.cells["city"], row.cells["goal"]) == ("Bern", "rest")
