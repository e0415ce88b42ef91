import re
import threading

import pyarrow.parquet as pq
import pytest

from fastragen.data.messages import as_text
from fastragen.envs.math.task import Math
from fastragen.errors import UserError
from fastragen.rollout.runtime.time_limits import EnvCalls
from tests.support.helpers import read_lines, start, write_rows
from tests.support.math_answers import as_validation, episodes, first_reward, judge_replies
from tests.support.rows import ROWS
from tests.support.tiers import exhaustive_case, slow_case


def judge(tmp_path, solution):
    env = Math(write_rows(tmp_path, [{"question": question, "answer": solution} for question in "ab"]))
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
        ("2^{2005}", ["2^{2005}", r"2 \cdot 4^{1002}"], ["2^{2004}"]),
        ("2^{2^{100}}", ["2^{2^{100}}"], ["2^{2^{99}}", "4"]),
        ("120", ["5!", r"\binom{10}{3}"], []),
        ("x^2 + 2x + 1", ["(x + 1)^2"], ["(x + 1)^3"]),
        ("1024", ["2**10", "2^10"], ["2**9", "1000 24"]),
        (r"2\sqrt{2}", ["2√2"], ["2√3"]),
        (r"2\pi", ["2*pi"], ["3*pi"]),
        (r"90^\circ", ["90°"], ["9°"]),
        ("x^2", ["x**2", "x²"], ["x³"]),
        ("3.5", ["3 1/2"], ["3 1/3"]),
        (-7, ["-7"], ["7"]),
        (r"It is $\boxed{6.4e21} \mathrm{~kg}$, or 0.1% of it.", ["6.4e21", r"6.4 \times 10^{21}"], ["6.4", "0.1"]),
        (r"First $\boxed{3}$. That was wrong, as the sum is $\boxed 8$.", ["8"], ["3", "3, 8"]),
        (r"So $x = \boxed{3}$ and $x = \boxed{8}$.", ["8, 3"], ["3", "8"]),
        (r"It is $\boxed{1\frac12},$ or $\boxed{\frac32}$.", ["1.5"], ["0.5"]),
        ("The answer is:\n7", ["7"], ["8"]),
        ("She sells 9 eggs for $2 each, and so makes $18 a day.", ["18"], ["9", "2"]),
        ("We add 1 to both sides. Then $x = 2y$.", ["2y"], ["1", "2"]),
        ("So $\\boxed{12}$, and x is 3.\n#### 3\nThe answer is: 3", ["3"], ["12"]),
        ("<think>Is it \\boxed{3}?</think><answer>8</answer>", ["8"], ["3"]),
        ("Add them.\nThe answer is 18 dollars for the whole 2 days.", ["18"], ["2"]),
        (["21"], ["21"], ["2"]),
        ([21], ["21"], ["2"]),
        ([r"\frac{1}{2}"], ["0.5"], ["2"]),
    ],
)
def test_answers_are_compared_as_mathematics(solution, right, wrong, tmp_path):
    env = judge(tmp_path, solution)
    assert [answer for answer in right + wrong if env.step(answer)[4]["success"]] == right


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [
        ('"[""21""]"', "21", "2"),
        (r'"[""\\frac{1}{2}""]"', "0.5", "2"),
        (r"['\\frac{1}{2}']", "0.5", "2"),
        ('"[1, 2]"', "1 <= x <= 2", "1"),
    ],
)
def test_a_list_of_one_in_a_csv_cell_is_its_item(cell, right, wrong, tmp_path):
    (tmp_path / "a.csv").write_text(f"question,answer\na,{cell}\nb,{cell}\n")
    env = start(Math(str(tmp_path / "a.csv")))
    assert [env.step(answer)[1] for answer in (wrong, right)] == [0, 0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,answer,points\na,1,5\nb,2,7\nTotal,,12\n", "line 4: this row, 'Total'"),
        ("id,question,answer\n1,a,5\n2,b,7\nTotal,,12\n", "line 4: this row, 'Total'"),
        ('question,answer\na,1\nb,"[""1"", ""2""]"\n', "line 3: 'answer' is a list of 2 results"),
        ("question,answer\na,1\nb,So. The answer is:\n", "line 3: there is no result"),
        ("question,answer\na,1\nb,[]\n", "line 3: there is no result"),
        ("question,answer\na,1\nb,so \\boxed{}\n", "line 3: there is no result"),
    ],
)
def test_a_row_without_one_result_is_named(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        Math(str(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("results", "right", "wrong"),
    [
        (["1,25", "7"], ["1.25", "5/4", "1,25"], ["125", "1", "25"]),
        (["-1.234,5 €", "7"], ["-1234.5"], ["1234.5", "-1.234"]),
        (["1,250", "0,5"], ["1.25", "1250"], ["125"]),
        (["1,250", "7"], ["1250"], ["1.25"]),
        (["1,3", "7"], ["3, 1"], ["3"]),
        (["1,3", r"\frac12"], ["3, 1"], ["1.3"]),
        (["1,3", "1,-1,7"], ["3, 1"], ["1.3"]),
        (["7-", "7"], ["-7"], ["7"]),
    ],
)
def test_a_comma_may_be_a_decimal_one_unless_the_column_shows_otherwise(results, right, wrong, tmp_path):
    rows = [{"question": f"q{number}", "answer": result} for number, result in enumerate(results)]
    env = as_validation(write_rows(tmp_path, rows), tmp_path)
    seed = dict(episodes(env))["q0"]
    assert [answer for answer in right + wrong if first_reward(env, seed, answer)] == right


@pytest.mark.parametrize(
    ("question", "is_unit"),
    [
        ("A rope of 7m loses 2m. What is left?", True),
        ("How many metres is it?", True),
        ("Simplify 3m + 2m.", False),
        ("Five ropes have $m$ metres each. How long are they?", False),
        ("Simplify it.", False),
    ],
)
def test_the_question_tells_whether_a_results_letter_is_a_unit(question, is_unit, tmp_path):
    env = as_validation(write_rows(tmp_path, [{"question": question, "answer": "5m"}]), tmp_path)
    assert [first_reward(env, 0, answer) for answer in ("5m", "5", "6m")] == [1, is_unit, 0]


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
    env = Math(write_rows(tmp_path, rows))
    train, val = questions(env, "train", range(1000, 1054)), questions(env, "val", range(6))
    assert sorted(train + val) == sorted(row["query"] for row in rows)
    assert not {text.split()[0] for text in train} & {text.split()[0] for text in val}
    assert Math(write_rows(tmp_path, rows)).train is env.train


def test_validation_rows_are_taken_out_of_training(tmp_path):
    env = Math(write_rows(tmp_path, ROWS), write_rows(tmp_path, ROWS[:5], "val.jsonl"))
    assert (len(env.train), len(env.val)) == (15, 5)


def last_box(solution):
    """By counting braces, with no code of the judge."""
    rest = solution.rpartition("\\boxed{")[2]
    return next(rest[:end] for end in range(len(rest)) if rest[: end + 1].count("}") > rest[:end].count("{"))


def after_marker(solution):
    return solution.rpartition("#### ")[2]


# For each file: the task's options, and a row's question, result and worked solution.
DATA_SETS = {
    "gsm8k/test.jsonl": ({}, lambda row: (row["question"], after_marker(row["answer"]), row["answer"])),
    "math/math500.jsonl": ({}, lambda row: (row["problem"], row["answer"], row["solution"])),
    "math/math500.jsonl by its solutions": (
        {"answer_column": "solution"},
        lambda row: (row["problem"], row["answer"], row["solution"]),
    ),
    "math/minerva.jsonl": ({}, lambda row: (row["problem"], last_box(row["solution"]), row["solution"])),
    "math/olympiadbench_60.jsonl": (
        {},
        lambda row: (row["question"], row["final_answer"][0], f"So the answer is {row['final_answer'][0]}."),
    ),
    "verl/gsm8k_test.parquet": (
        {},
        lambda row: (row["prompt"][-1]["content"], row["reward_model"]["ground_truth"], row["extra_info"]["answer"]),
    ),
}


@pytest.mark.parametrize("name", DATA_SETS)
@pytest.mark.parametrize("count", [slow_case(20), exhaustive_case(None)])
def test_a_data_sets_own_results_and_solutions_are_right_and_other_values_wrong(name, count, data, tmp_path):
    path = data / name.split()[0]
    options, read = DATA_SETS[name]
    rows = pq.read_table(path).to_pylist() if path.suffix == ".parquet" else read_lines(path)
    env = as_validation(path, tmp_path, **options)
    seeds = {as_text(prompt): seed for prompt, seed in episodes(env)}
    misjudged = []
    for question, result, solution in map(read, rows[:count]):
        wrong = re.sub(r"\d(?=\D*$)", lambda digit: "3" if digit[0] == "7" else "7", result)
        wrong = "7" if wrong == result else wrong
        replies = [rf"So it is \boxed{{{result}}}.", solution, rf"{solution} No, it is \boxed{{{wrong}}}."]
        if [first_reward(env, seeds[question.strip()], reply) for reply in replies] != [1, 1, 0]:
            misjudged.append(result)
    assert (misjudged, env.task_counts["val"]) == ([], len(rows))


@pytest.mark.slow
def test_real_replies_are_judged_at_least_as_well_as_by_math_verify(data, tmp_path):
    judged = judge_replies(data, tmp_path)
    assert sum(one.ours for one in judged if one.published) == sum(one.published for one in judged) == 728
    assert sum(one.corrected for one in judged) == 737
    assert [one for one in judged if one.ours != one.corrected] == []
    assert all(one.ours for one in judged if one.math_verify)


@pytest.mark.parametrize(
    "answer",
    [
        *("9**9**9", "9^9^9", "It is 10^{10^{10}}.", "(10^9)!", "999999999!", "e^{e^{e^{e^9}}}", "(a+b+c+d+x)^{99}"),
        *(r"\gcd(9^{9^9}, 3)", r"\binom{999999999}{99999999}", r"\sum_{i=1}^{10^9} i^i", r"\{9^{9^9}, 1\}"),
        *("1E99999999", r"\sqrt[9^{9^9}]{2}", r"\int_0^1 e^{x^x}\sin(x^9) dx"),
        *("(" * 5000 + "18" + ")" * 5000, "x^" * 400 + "x", "9" + "!" * 900, "18 " * 400_000),
    ],
    ids=lambda answer: answer[:20],
)
def test_an_answer_that_would_take_for_ever_is_wrong_not_a_failure(answer, tmp_path):
    env = judge(tmp_path, "18")
    calls = EnvCalls(timeout=20)
    calls.submit(0, lambda: env.step(answer)[1], blocking=False)
    assert calls.collect(wait=True) == [(0, 0)]
