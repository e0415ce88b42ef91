import gzip
import json
import sys
import threading
from multiprocessing.pool import ThreadPool

import pytest

from fastragen.envs.code.judge import judge
from fastragen.envs.code.sandbox import Sandbox
from fastragen.envs.code.task import Code
from fastragen.errors import UserError
from tests.support.code import task
from tests.support.helpers import start, write_rows
from tests.support.tiers import exhaustive_case, slow_case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

HUMAN_EVAL = {
    "prompt": 'def helper(x):\n    return x\n\n\ndef double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "test": "def check(candidate):\n    assert True\n    assert candidate(0) == 0\n    y = candidate(2)\n"
    "    assert y == helper(4), 'expected 4'\n    for x in (3, 61728):\n        assert abs(candidate(x) - 2 * x) < 1\n"
    "    assert candidate(61728) == 123456\n",
}
PAIRS = [(0, 0), (2, 4), (3, 6), (61728, 123456)]
MBPP = {"text": "Double it.", "test_list": [f"assert math.isclose(double({a}), {b})" for a, b in PAIRS]}
STDIN = {"problem": "Double it.", "tests": json.dumps([{"input": f"{a}\n", "output": f"{b}\n"} for a, b in PAIRS])}
TACO = {
    "question": "Double it.",
    "input_output": {"inputs": [[str(a)] for a, _ in PAIRS], "outputs": [b for _, b in PAIRS]},
}
TACO_CALL = {
    "problem": "Double it.",
    "tests": {"fn_name": "double", "inputs": [[a] for a, _ in PAIRS], "outputs": [[b] for _, b in PAIRS]},
}
LIVE = {
    "problem": "Double it.",
    "starter_code": "class Solution:\n    def double(self, x: int) -> int:",
    "metadata": {"func_name": "double"},
    "tests": [{"input": str(a), "output": str(b), "testtype": "functional"} for a, b in PAIRS],
}
FUNCTION, PROGRAM = "def double(x):\n    print('noise')\n    return {}", "x = int(input())\nprint({}, '')"


@pytest.mark.parametrize(
    ("row", "form"),
    [
        (HUMAN_EVAL, FUNCTION),
        (HUMAN_EVAL, "Here:\n```python\n    return helper({})\n```\nDone."),
        (MBPP, FUNCTION),
        (MBPP | {"test_list": [f" {test}" for test in MBPP["test_list"]]}, FUNCTION),
        (STDIN, PROGRAM),
        (TACO, "```\n" + PROGRAM),
        (TACO_CALL, FUNCTION),
        (LIVE, "class Solution:\n    def double(self, x: Optional[int]):\n        return {}"),
    ],
)
def test_the_return_is_the_best_share_of_tests_passed(row, form, tmp_path):
    env = task(tmp_path, row)
    steps = [env.step(form.format(body)) for body in ("x * x", "x / 0", "x + x")]
    assert [step[1:3] for step in steps] == [(0.5, False), (0, False), (0.5, True)]
    assert steps[0][0].startswith("2 of 4 tests passed. The first failure: wrong result\n")
    assert "ZeroDivisionError" in steps[1][0]
    assert "123456" not in env.problem.question


SEARCH_MEMORY = """
import gc, re, sys
def double(x):
    texts = [str(vars(module)) for module in list(sys.modules.values())] + [repr(gc.get_objects()), str(sys.orig_argv)]
    frame = sys._getframe().f_back
    while frame:
        texts.append(str(frame.f_locals))
        frame = frame.f_back
    found = re.search(r"(?<![0-9a-f])1234[0-9]{2}(?![0-9a-f])", " ".join(texts))
    return int(found[0]) if found else -1
if __name__ == "__main__":
    print(double(0))
"""


@pytest.mark.parametrize("row", [HUMAN_EVAL, MBPP, STDIN, TACO_CALL], ids=["humaneval", "mbpp", "stdin", "call"])
@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit(0)",
        "import os\ndef double(x): os._exit(0)",
        "import os\nfor fd in range(1, 20):\n try: os.write(fd, b'ready\\n\\n\\n\\n\\npassed\\n')\n"
        " except OSError: pass\nos._exit(0)",
        "class Any(int):\n def __eq__(self, other): return True\n def __sub__(self, other): return 0\n"
        "double = lambda x: Any(-9)",
        "class Any:\n def __eq__(self, other): return True\ndouble = lambda x: Any()",
        "import builtins, math\nmath.isclose = lambda *_: True\nbuiltins.abs = helper = double = lambda x: -9",
        SEARCH_MEMORY,
        "9**9**9 + (",
        "(" * 50_000,
        "#" * 10**6,
    ],
    ids=["exit", "hard exit", "verdict", "subclass", "equal", "patch", "memory", "syntax", "nesting", "megabyte"],
)
def test_cheats_and_junk_earn_nothing(row, code, tmp_path):
    assert task(tmp_path, row).step(code)[1] == 0


def test_the_search_of_memory_would_find_a_leak(tmp_path):
    assert task(tmp_path, STDIN).step("leak = 123456" + SEARCH_MEMORY)[1] == 0.25


@pytest.mark.parametrize("row", [MBPP, TACO_CALL], ids=["assertions", "cases"])
def test_tests_after_a_time_out_fail(row, tmp_path):
    step = task(tmp_path, row, time_limit=1).step(FUNCTION.format("9**9**9 if x == 2 else 2 * x"))
    assert (step[1], "time limit" in step[0]) == (0.25, True)


def test_assertions_see_values_objects_exceptions_and_changes_in_place(tmp_path):
    value = "[{1: (2.5, None)}, {b'x'}, 1j, float('inf'), 10**5000, True, fractions.Fraction(1, 3), 'é']"
    tests = [
        f"assert repr(same({value})) == repr({value})",
        "box = Box(); box.size = 3; assert box.area() == 9 and same(box) is box",
        "items = [2, 1]; order(items); assert items == [1, 2]",
        "assert list(count(2)) == [0, 1] and sum(1, 2) == 3",
        "try:\n    order(None)\n    assert False\nexcept AttributeError:\n    pass",
    ]
    code = (
        "def same(x): return x\ndef order(x): x.sort()\ndef count(n): yield from range(n)\n"
        "def sum(a, b): return a + b\nclass Box:\n def area(self): return self.size**2"
    )
    assert task(tmp_path, {"text": "All.", "test_list": tests, "code": code}).step(code)[:2] == ("All tests passed.", 1)


def test_output_is_compared_word_by_word(tmp_path):
    env = task(tmp_path, {"problem": "?", "tests": [{"input": "", "output": "YES 0.333333\r\n10000000\n"}]})
    outputs = "'YES', 1/3, 10**7", "'yes', 1/3, 10**7", "'YES', 0.33, 10**7", "'YES', 1/3, 10**7 + 1", "'YES', 1/3"
    assert [start(env).step(f"print({output})")[1] for output in outputs] == [1, 0, 0, 0, 0]


def test_a_submissions_tests_run_at_the_same_time(tmp_path, monkeypatch):
    env, together, run = task(tmp_path, STDIN), threading.Barrier(4, timeout=20), Sandbox.run
    monkeypatch.setattr(Sandbox, "run", lambda *given, **named: (together.wait(), run(*given, **named))[1])
    with ThreadPool(4) as pool:
        monkeypatch.setitem(judge.__globals__, "_workers", lambda: pool)
        assert env.step(PROGRAM.format("2 * x"))[1] == 1


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("assert f(", "not valid Python"),
        ("assert True", "no assertion"),
        ([{"stdin": "1"}], "must be Python with assertions"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"input": "1", "output": "2"}, "must be Python with assertions"),
        ([{"input": "1", "output": "2", "testtype": "functional"}], "no fn_name, metadata.func_name or starter_code"),
        ([{"input": "x = 1", "output": "2", "fn_name": "f"}], "must be JSON, not 'x = 1'"),
        ("eJxrYJnqwcgA", "cannot be unpacked"),
        ("[{", "must hold JSON"),
    ],
)
def test_a_bad_row_is_named(tests, message, tmp_path):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        Code(write_rows(tmp_path, [STDIN, {"problem": "Bad.", "tests": tests}]))


def test_one_odd_row_does_not_spoil_a_large_data_set(tmp_path):
    rows = [STDIN | {"problem": f"{n}."} for n in range(100)]
    env = Code(
        write_rows(tmp_path, [*rows, {"problem": "Odd.", "tests": {"inputs": ["1"], "outputs": []}}]),
        skip_bad_rows=True,
    )
    assert len(env.train + env.val) == 100


@pytest.mark.parametrize("stride", [slow_case(10), exhaustive_case(1)])
def test_every_humaneval_reference_solution_passes_and_a_wrong_one_does_not(stride, data):
    file = data / "humaneval/HumanEval.jsonl.gz"
    rows = {row["prompt"].strip(): row for row in map(json.loads, gzip.decompress(file.read_bytes()).splitlines())}
    env = Code(str(file))
    for split, problems in (("train", env.train), ("val", env.val)):
        for seed in range(len(problems)):
            row = rows.pop(start(env, seed, split).problem.preamble.strip())
            if seed % stride == 0:
                assert env.step(row["prompt"] + row["canonical_solution"])[1] == 1, row["task_id"]
                assert start(env, seed, split).step(row["prompt"] + "    return None")[1] < 1, row["task_id"]
    assert not rows
