"""The layouts in which data sets store programming problems."""

import base64
import json
import os
import pickle
import sys
import zlib

import pytest

from fastragen.envs.code.judge import usual_imports
from fastragen.envs.code.problems import Pair
from fastragen.envs.code.task import Code
from tests.support.code import task
from tests.support.helpers import start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

STARTER = "class Solution:\n    def go(self, x):\n"
CALL = {"input": "4", "output": "5", "testtype": "functional"}


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


@pytest.mark.parametrize(
    "row",
    [
        {"tests": json.dumps([CALL | {"metadata": {"func_name": "go"}}])},
        {"tests": [CALL], "metadata": '{"func_name": "go"}'},
        {"tests": [CALL], "metadata": "from a contest", "starter_code": "# def other():\n" + STARTER},
        {"tests": {"fn_name": "go", "inputs": ["4"], "outputs": [5]}},
        {"test": packed({"input_output": json.dumps({"fn_name": "go", "inputs": ["4"], "outputs": ["5"]})})},
        {"public_test_cases": "[]", "private_test_cases": packed(json.dumps([CALL])), "starter_code": STARTER},
    ],
)
def test_the_ways_to_store_a_functions_tests(row, tmp_path):
    assert task(tmp_path, {"question": "Add one."} | row).problem.tests == [Pair("go", [4], [5])]


def test_code_contests_three_kinds_of_tests_all_count(tmp_path):
    row = {
        "description": "Double it.",
        "public_tests": {"input": ["0\n"], "output": ["0\n"]},
        "private_tests": {"input": [], "output": []},
        "generated_tests": {"input": ["3\n", "40\n"], "output": ["6\n", "80\n"]},
    }
    cases = [Pair(None, "0\n", "0\n"), Pair(None, "3\n", "6\n"), Pair(None, "40\n", "80\n")]
    assert task(tmp_path, row).problem.tests == cases
    assert (
        task(tmp_path, row, val=row | {"description": "Other."}, tests_column="generated_tests").problem.tests
        == cases[1:]
    )


def test_pickled_tests_are_never_unpickled(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    tests = json.dumps([{"input": "1" * 500, "output": "2"}])
    assert len(task(tmp_path, {"question": "?", "tests": packed([Harmful(), tests])}).problem.tests) == 1
    assert not (tmp_path / "made").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "tests",
    [
        '{"fn_name": "f", "inputs": [[POWER]], "outputs": [[POWER0]]}',
        '[{"fn_name": "f", "input": "POWER", "output": "POWER0"}]',
        '{"inputs": [POWER], "outputs": ["POWER0"]}',
        '"assert f(POWER) == POWER0"',
    ],
    ids=["TACO", "LiveCodeBench", "stdin", "assertion"],
)
def test_integers_past_pythons_limit_of_digits(tests, tmp_path):
    limit = sys.get_int_max_str_digits()
    tests = tests.replace("POWER", "1" + "0" * 4500)
    (tmp_path / "a.jsonl").write_text("".join(f'{{"question": "{name}", "tests": {tests}}}\n' for name in "ab"))
    env = Code(str(tmp_path / "a.jsonl"))
    code = "def f(n): return 10 * n + {}\nif __name__ == '__main__': print(f(int(input())))"
    assert [start(env).step(code.format(error))[1] for error in (0, 1)] == [1, 0]
    assert sys.get_int_max_str_digits() == limit


def test_the_usual_imports_are_live_code_benchs_and_hide_no_built_in():
    modules = "string re datetime collections heapq bisect copy math random statistics itertools functools operator io"
    theirs, ours = {}, {}
    exec("".join(f"from {name} import *\n" for name in [*modules.split(), "json", "builtins"]), theirs)
    exec(f"import sys, json, {', '.join(modules.split())}", theirs)
    exec(usual_imports(" ".join([*theirs, "List", "maxsize"]), ()), ours)
    public = [name for name in theirs if not name.startswith("_")]
    assert [name for name in public if eval(name, ours) is not theirs[name]] == []
    assert eval("pow(2, 5, 7), List[int].__origin__, maxsize", ours) == (4, list, sys.maxsize)
    assert usual_imports("print(2 * int(input()))", ()) == ""


@pytest.mark.slow
def test_the_usual_imports_do_not_solve_the_problem(tmp_path):
    env = task(tmp_path, {"question": "?", "tests": {"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]}})
    assert [env.step(code)[1] for code in ("", "# gcd")] == [0, 0]
    assert env.step("class Solution:\n    def gcd(self, a, b): return gcd(a, b)")[1] == 1


@pytest.mark.slow
def test_code_at_the_end_of_a_question_gives_its_imports_but_not_its_function(tmp_path):
    question = "Mend this.\n\nfrom typing import List\n\ndef first(items: List[int]):\n    return items[-1]"
    env = task(tmp_path, {"question": question, "tests": "assert first([1]) == 1\nassert first([1, 2]) == 1"})
    assert [env.step(code)[1] for code in ("", "def first(items: List[int]): return items[0]")] == [0, 1]


SOLUTIONS = {
    "three cards": "for _ in range(int(input())):\n    row = input()\n"
    "    print('NO' if row in ('bca', 'cab') else 'YES')",
    "countSeniors": "class Solution:\n    def countSeniors(self, details: List[str]) -> int:\n"
    "        return sum(int(detail[11:13]) > 60 for detail in details)",
    "expectation_number": "return len(set(scores))",
}


@pytest.mark.slow
def test_sandbox_fusions_files(data):
    unsolved = dict(SOLUTIONS)
    for name, rows in (("live_code_bench_v1_2", 2), ("mhpp_3", 3)):
        env = Code(str(data / f"code/{name}.jsonl"))
        assert sum(env.task_counts.values()) == rows
        for split, count in env.task_counts.items():
            for seed in range(count):
                assert start(env, seed, split).step("pass")[1] == 0
                for clue in [clue for clue in unsolved if clue in env.problem.question]:
                    assert env.step(f"```python\n{unsolved.pop(clue)}\n```")[1] == 1
    assert not unsolved
