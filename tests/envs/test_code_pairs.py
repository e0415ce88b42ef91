"""Pairs of input and output: how they reach a submission, and what counts as the same result."""

import sys

import pytest

from fastragen.envs.code.judge import same_output, same_value
from tests.support.code import verdicts

needs_bubblewrap = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("6.0", "6"),
        ("6", "6.000"),
        ("5.9999999999", "6"),
        ("-0.0", "0"),
        ("1e+18", "1000000000000000000"),
        ("1.5e+20", "150000000000000000000.0"),
        ("0.0000001", "1e-07"),
        ("0.5 2.0", ".5\n2."),
        ("1234567.1", "1234567.5"),
    ],
)
def test_numbers_are_compared_by_value(printed, expected):
    assert same_output(printed, expected)


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("6.01", "6"),
        ("-6.0", "6"),
        ("50000000000000001", "50000000000000000"),
        ("5e+16", "50000000000000001"),
        ("10000001.0", "10000000"),
        ("11", "0011"),
        ("0011", "11"),
        ("100", "1e2"),
        ("nan", "1.0"),
        ("inf", "1.0"),
        ("1_0", "10"),
        ("1e999999999", "1.0"),
        pytest.param("2" * 400 + ".0", "1" * 400 + ".0", id="too large for a float"),
    ],
)
def test_other_numbers_and_text_that_resembles_one_are_not(printed, expected):
    assert not same_output(printed, expected)


def test_floats_in_a_result_have_a_tolerance_at_any_depth():
    assert same_value({"a": [0.1 + 0.2]}, {"a": [0.3]})
    assert not any(same_value(value, {"a": [0.3]}) for value in ({"a": [0.31]}, {}, {"a": [0.3], "b": 1}))


@needs_bubblewrap
@pytest.mark.parametrize(
    "code",
    [
        "print(open('/dev/stdin').read())",
        "import pathlib; print(pathlib.Path('/proc/self/fd/0').read_text())",
        "import os; os.write(1, os.read(os.open('/dev/fd/0', os.O_RDONLY), os.fstat(0).st_size))",
        "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())",
        "import fileinput; print(*fileinput.input())",
        "print('noise', file=open('/dev/stderr', 'w')); open('/dev/stdout', 'w').write(open(0).read())",
    ],
)
def test_the_ways_to_read_input_and_print(code, tmp_path):
    row = {"problem": "Echo it.", "tests": [{"input": "1 é\n2\n", "output": "1 é\n2\n"}]}
    assert verdicts(tmp_path, row, code) == [None]


def function_row(inputs, outputs):
    return {"problem": "?", "tests": {"fn_name": "f", "inputs": inputs, "outputs": outputs}}


@needs_bubblewrap
def test_integer_keys_are_restored_where_the_data_sets_judge_restores_them(tmp_path):
    code = "def f(*given): return repr(given)"
    given = [{"1": {"2": 3}, "-4": 5}, {"6": 7}, {"1": 1, "a": 2}, {"01": 1}]
    received = ({1: {"2": 3}, -4: 5}, {6: 7}, {"1": 1, "a": 2}, {"01": 1})
    assert verdicts(tmp_path, function_row([given], [[repr(received)]]), code) == [None]
    live = {"problem": "?", "tests": [{"input": '{"1": 2}', "output": "\"({'1': 2},)\"", "fn_name": "f"}]}
    assert verdicts(tmp_path, live, code) == [None]


@needs_bubblewrap
def test_a_function_has_the_judges_imports_and_may_return_what_equals_the_stored_result(tmp_path):
    code = (
        "from fractions import Fraction\nclass Solution: pass\n"
        "def f(x: List[int]): return Counter(x), (Fraction(1, 2), Fraction(10**30)), pow(2, 5, 7), gcd(*x)"
    )
    row = function_row([[[4, 4]]], [[[{"4": 2}, [0.5, 10**30], 4, 4]]])
    assert verdicts(tmp_path, row, code) == [None]
    assert "holds a set" in verdicts(tmp_path, row, "def f(x): return {1}")[0]
