"""MBPP's reference solutions pass, and constants pass only the tests that expect them."""

import ast
import sys
import warnings

import pytest

from fastragen.envs.code.judge import judge
from fastragen.envs.code.problems import Problem
from fastragen.envs.code.sandbox import Sandbox
from fastragen.envs.code.script import Assertions
from fastragen.envs.code.task import Code
from tests.support.code import task
from tests.support.helpers import read_lines, write_rows
from tests.support.tiers import exhaustive_case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

# The order of a set, Counters, a function named `sum`, trees and other classes, a type as an argument, `sys.getsizeof`.
HARD = {2, 40, 88, 126, 367, 533, 596, 601, 927}


@pytest.fixture(scope="module")
def rows(data):
    return read_lines(data / "mbpp/mbpp.jsonl")


def test_the_hard_rows_get_full_reward(rows, tmp_path):
    rewards = {row["task_id"]: task(tmp_path, row).step(row["code"])[1] for row in rows if row["task_id"] in HARD}
    assert rewards == dict.fromkeys(HARD, 1)


def constant_solution(row):
    """Return code that always gives the first test's expected value, and the verdicts that it deserves."""
    with warnings.catch_warnings(action="ignore"):  # about escapes in strings
        comparisons = [ast.parse(test.strip()).body[0].test for test in row["test_list"]]
        reference = ast.parse(row["code"]).body
    expected = [eval(ast.unparse(comparison.comparators[0]), {"sys": sys}) for comparison in comparisons]
    classes = [ast.unparse(node) for node in reference if isinstance(node, ast.ClassDef)]
    functions = [f"def {node.name}(*_): return {expected[0]!r}" for node in reference if type(node) is ast.FunctionDef]
    return "\n".join(classes + functions), [None if value == expected[0] else "wrong result" for value in expected]


def judge_together(submissions):
    """Judge each (id, tests, code), and return the verdicts by id.

    Starting sandboxes is most of the cost, so problems with no name in common share a pair, each in its own namespace.
    """
    verdicts = {}
    while submissions:
        taken, left, batch = set(), [], []
        for submission in submissions:
            wanted = submission[1].wanted
            (batch if taken.isdisjoint(wanted) else left).append(submission)
            taken.update(wanted)
        code = "".join(
            f"own = {{}}\nexec({code!r}, own)\nglobals().update({{name: own[name] for name in {tests.wanted}}})\n"
            for _, tests, code in batch
        )
        merged = Assertions(
            setup="".join(tests.setup for _, tests, _ in batch),
            wanted=[name for _, tests, _ in batch for name in tests.wanted],
            steps=[step for _, tests, _ in batch for step in tests.steps],
        )
        results = iter(judge(Sandbox("bubblewrap", 60, 1024), Problem("", "", merged), code))
        verdicts |= {number: [next(results) for _, counts in tests.steps if counts] for number, tests, _ in batch}
        submissions = left
    return verdicts


@pytest.mark.parametrize("stride", [20, exhaustive_case(1)])
def test_references_pass_and_a_constant_passes_only_the_tests_that_expect_it(stride, rows, tmp_path):
    assert len(rows) == 974
    chosen = {row["task_id"]: row for row in rows if row["task_id"] % stride == 0 or row["task_id"] in HARD}
    env = Code(write_rows(tmp_path, [row | {"text": f"{number} {row['text']}"} for number, row in chosen.items()]))
    tests = {int(problem.question.split()[0]): problem.tests for problem in env.train + env.val}

    references = judge_together([(number, tests[number], row["code"]) for number, row in chosen.items()])
    assert references == {number: [None] * len(row["test_list"]) for number, row in chosen.items()}

    constants = {number: constant_solution(row) for number, row in chosen.items()}
    found = judge_together([(number, tests[number], code) for number, (code, _) in constants.items()])
    assert found == {number: deserved for number, (_, deserved) in constants.items()}
