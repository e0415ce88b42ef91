import pytest

from fastragen.envs.dataset import DatasetTask
from fastragen.errors import UserError
from tests.support.chat import returns_for
from tests.support.helpers import write_rows


def task(folder, text, expression='answer == row["answer"]'):
    (folder / "a.csv").write_text(text)
    (folder / "r.py").write_text(f"def reward(answer, row):\n    return {expression}")
    return {"name": "dataset", "data": str(folder / "a.csv"), "reward": f"{folder}/r.py:reward"}


@pytest.mark.parametrize(
    "expression",
    [
        'answer == row["answer"]',
        'answer == row.get("answer")',
        'answer == row.get("ANSWER", "2")',
        'answer == row.pop("answer") and "Answer" not in row',
        '"answer" in row and answer == row["Answer"]',
        'answer == row.get("other", "1") and list(row) == ["Question", "Answer"]',
    ],
)
def test_every_way_to_ask_for_a_cell_finds_it_in_any_letter_case(expression, tmp_path):
    env = task(tmp_path, "Question,Answer\nOne?,1\nAnd one?,1\n", expression)
    assert returns_for("121", env) == [1, 0, 1]


@pytest.mark.parametrize("row", ["Total,,12", "Average,,6", "Source: the spring exam", "Three?,,1\nFour?,4,1"])
def test_a_sheets_row_without_an_answer_is_named(row, tmp_path):
    with pytest.raises(UserError, match=r"line 4: .*[Rr]emove"):
        returns_for("1", task(tmp_path, f"question,answer,points\nOne?,1,5\nTwo?,2,7\n{row}\n"))


def test_other_formats_may_leave_an_answer_out(tmp_path, caplog):
    rows = [{"question": "One?", "answer": 1}, {"question": "A poem?", "answer": None}]
    env = DatasetTask(write_rows(tmp_path, rows))
    assert len(env.train + env.val) == 2
    assert "no 'answer' in 1 of its rows, first in line 2" in caplog.text
