import re

import pytest

from fastragen.envs.countdown import Countdown
from fastragen.errors import UserError
from tests.support.experts import countdown_expression
from tests.support.helpers import start, write_rows
from tests.support.tiers import exhaustive_case


@pytest.mark.parametrize("count", [30, exhaustive_case(1000)])
def test_an_expert_solves_every_puzzle_and_a_wrong_answer_does_not(count):
    env = Countdown()
    for seed in range(count):
        question = env.reset(seed=seed, options={"split": "train"})[0]
        right = countdown_expression(question)
        assert [env.step(answer)[1] for answer in (right, f"-{right}", f"{right} * 1")] == [1, 0.1, 0]


def test_a_reordering_does_not_cross_the_split():
    env = Countdown(numbers=2, largest=6)
    train, val = ({start(env, seed, split).puzzle.family for seed in range(300)} for split in ("train", "val"))
    assert len(val) > 1
    assert not train & val


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("8 / (3 - 8 / 3)", 1),  # 23.99999999999999 in floats
        ("8 ÷ (3 − 8 ÷ 3) = 24", 1),
        ("8 + 8 + 3 + 3 = 24", 0.1),
        ("8 / (3 - 3) + 8", 0.1),
        ("8 * 3", 0),
        ("24", 0),
        ("8 ** 3 // 8 + 3", 0),
        ("8(3)(8)(3)", 0),
        ("9**9**9", 0),
        ("__import__('os').getpid()", 0),
        ("(" * 140 + "8" + ")" * 140, 0),
        ("-" * 290 + "8+8+3+3", 0.1),
        ("(" * 10**6, 0),
        ("", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_rewards(answer, reward, tmp_path):
    env = Countdown(*(write_rows(tmp_path, [{"nums": [3, 3, 8, 8], "target": n}], f"{n}.jsonl") for n in (24, 25)))
    assert start(env).step(answer)[1:3] == (reward, True)


def test_numbers_as_a_spreadsheet_holds_them(tmp_path):
    (tmp_path / "a.csv").write_text('Nums;Target\r\n[10, 100];"1,000"\r\n[ 7 3];4.0\r\n\r\n2,5;7\r\n', "utf-8-sig")
    env = Countdown(str(tmp_path / "a.csv"))
    assert sorted(env.train + env.val) == [((2, 5), 7), ((7, 3), 4), ((10, 100), 1000)]


@pytest.mark.parametrize("row", ["1 2;2.5", "1 2;1.000", "1;1", "1 x;1", "1,000 2;5", "-1 2;1"])
def test_a_bad_row_is_named(row, tmp_path):
    (tmp_path / "a.csv").write_text(f"nums;target\n1 2;3\n{row}\n")
    with pytest.raises(UserError, match=re.escape("a.csv, line 3:")):
        Countdown(str(tmp_path / "a.csv"))
