"""Replies as models write them: the last program is run, as it was written."""

import ast
import gzip
import json
import sys
from textwrap import dedent, indent

import pytest

from fastragen.envs.code import replies
from fastragen.envs.code.problems import Pair, Problem
from fastragen.envs.code.replies import program_in
from fastragen.envs.code.script import Assertions
from fastragen.envs.code.task import Code
from tests.support.chat import END, play_chat
from tests.support.code import task
from tests.support.helpers import write_rows

needs_bubblewrap = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

STUB = 'def triple(x):\n    """Three times x."""'
HUMAN_EVAL = {"prompt": STUB, "entry_point": "triple", "test": "def check(f):\n    assert f(2) == 6\n"}
READS = Problem("?", "", [Pair(None, "2", "6")])
DEFINES = Problem("?", STUB, Assertions("", ["triple"], []), STUB)
METHOD = Problem("?", "", [Pair("triple", [2], [6])], "class Solution:\n    def triple(self, x: int) -> int:")
PROGRAM = "def triple(x):\n    return 3 * x\nresult = triple(int(input()))\nprint(result)"
DRAFT = "```python\ndef triple(x):\n    return x\nprint(triple(int(input())))\n```"

FORMS = [
    "CODE",
    "CODE```",
    "CODE\n```\nThat is all.",
    "CODE\n```\n6\n```",
    *(
        f"```{info}\nCODE\n```"
        for info in ("", "py", "python3", "Python", " python ", 'python title="a.py"', "{python}")
    ),
    "~~~python\nCODE\n~~~",
    "~~~python\nCODE",
    "````python\nCODE\n````",
    "````markdown\n```python\nCODE\n```\n````",
    "Here's my program: ```python\nCODE\n``` It's short.",
    "Here:\n```python\nCODE```\nDone.",
    "Here:\n```python\nCODE",
    'I\'ll use a ```python block, with no """ in it:\n```python\nCODE\n```',
    "A line such as\n```\n4\n```\nis read by:\n```python\nCODE\n```",
    f"First try:\n{DRAFT}\nNo, wait.\n```python\nCODE\n```",
    f"{DRAFT}\nBetter:\n```\nCODE\n```",
    f"{DRAFT.removesuffix('```')}```python\nCODE\n```",
    "```python\nCODE\n```\nOutput:\n```\n6\n```",
    "```\nCODE\n```\nOutput:\n```\nInput: 2\nOutput: 6\n```",
    "```python\nCODE\n```\nRun it:\n```bash\necho 2 | python -c 'print(1)'\n```\nor\n```\n$ python a.py < input\n```",
    "```python\nCODE\n```\nUsage:\n```python\nprint(triple(2))  # 6\nassert triple(1) == 3\n```",
    "```python\nCODE\n```\n```python\n>>> print(triple(2))\n6\n```",
    "```python\nCODE\n```\n```python\ndef test_it():\n    return triple(1) == 3\n```",
    "```python\nCODE\n```\n1. ```python\ndef triple(x):\n```\n2. ```python\nreturn 3 * x\n```",
    "```python\nCODE\n```\n```python\n# Given the input 2:\nprint('input', result)\n```\n```python\n# print 6\n```",
    "```python\nCODE\n```\nYou might add:\n```python\nif x < 0:\n    return None\n```",
    "```python\nCODE\n```\nIn C++:\n```c++\nint main() { print(6); }\n```",
    pytest.param("So " * 50_000 + "\n```python\nCODE\n```", id="long working"),
]


@pytest.mark.parametrize("form", FORMS)
def test_the_last_program_is_found_among_prose_drafts_and_examples(form):
    for problem in (READS, DEFINES):
        for line_end in ("\n", "\r\n"):
            assert program_in(form.replace("CODE", PROGRAM).replace("\n", line_end), problem) == PROGRAM


@pytest.mark.parametrize("reply", [indent(f"```python\n{PROGRAM}\n```", "    "), indent(PROGRAM, "  ")])
def test_a_program_may_be_indented_as_a_whole_and_then_stripped(reply):
    for problem in (READS, DEFINES):
        assert [program_in(text, problem).strip() for text in (reply, reply.strip())] == [PROGRAM, PROGRAM]


@pytest.mark.parametrize("reply", ["```python print(6)```", "```print(6)```", "It is ```python print(6)```, I think."])
def test_a_block_of_one_line(reply):
    assert program_in(reply, READS) == "print(6)"


@pytest.mark.parametrize("form", ["CODE", "Here:\n```python\nCODE\n```\nDone."])
def test_fences_in_strings_and_comments_are_code(form):
    code = 'a = "```"  # or ```\nb = """\n```python\nprint(0)\n```\n~~~\n"""\nprint(a, b, \'\\\'```\')'
    assert program_in(form.replace("CODE", code), READS) == code


@pytest.mark.parametrize(
    ("problem", "last"),
    [
        (READS, "print(0)"),
        (READS, "n = int(input())\nprint(m)"),
        (READS, "n = int(input())\nfor"),
        (DEFINES, "def triple(x):\n    return x +"),
        (DEFINES, "triple = lambda x: 0"),
        (DEFINES, "def triple(x):\n    return 3"),
    ],
)
def test_a_faulty_last_program_is_not_replaced_by_a_draft(problem, last):
    assert program_in(f"```python\n{PROGRAM}\n```\nOr rather:\n```python\n{last}\n```", problem) == last


def test_a_walk_through_the_program_does_not_replace_it():
    parts = [
        "def triple(x):\n    y = x",
        "    if y < 0:\n        print('NO')",
        "    return 3 * y",
        "print(triple(int(input())))",
    ]
    program = "\n".join(parts)
    reply = "\nThen:\n".join(f"```python\n{code}\n```" for code in (program, *parts))
    assert program_in(reply, READS) == program_in(reply, DEFINES) == program


def test_a_last_program_may_be_a_part_of_its_draft():
    last = "print(3 * int(input()))"
    assert program_in(f"```python\n{last}\nprint('debug')\n```\n```python\n{last}\n```", READS) == last


@pytest.mark.parametrize(
    "body",
    [
        "    twice = 2 * x\n    return twice + x",
        "    return 3 * x",
        "    # Add it up.\n    return (x +\n            x + x)",
        "    if x:\n        return 3 * x",
        "    if not x:\n        return 0\n    return 3 * x",
        "    def add(a, b):\n        return a + b\n\n    return add(x, 2 * x)",
        "\ty = x\n\tfor _ in 'ab':\n\t\ty += x\n\treturn y",
        "  y = 3 * x\n  return y",
    ],
)
def test_a_body_completes_the_signature_with_or_without_its_indent(body):
    usage = "\nUsage:\n```python\nprint(triple(2))\n```"
    for reply in (body, body.strip(), dedent(body), f"Here:\n```python\n{body}\n```{usage}"):
        function, method = {}, {}
        exec(program_in(reply, DEFINES), function)
        exec(program_in(reply, METHOD), method)
        assert function["triple"](2) == method["Solution"]().triple(2) == 6


def test_a_body_keeps_its_strings_and_what_follows_it():
    exec(program_in("text = '''a\nb'''\n    return helper(text)\n\nhelper = str.upper", DEFINES), names := {})
    assert names["triple"](2) == "A\nB"


def test_only_the_last_blocks_of_a_reply_that_loops_are_compiled(monkeypatch):
    parsed, calls = replies._parsed, []
    monkeypatch.setattr(replies, "_parsed", lambda code: (calls.append(code), parsed(code))[1])
    assert program_in("```python\nprint(0)\n```\n" * 5000 + "```python\nprint(6)", READS) == "print(6)"
    assert len(calls) < 500


@needs_bubblewrap
@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply_format", "form"),
    [("tags", "DRAFT</think><answer>\nBODY\n</answer>"), ("chat", f"<think>DRAFT</think>\n\nBODY{END}")],
)
def test_a_body_is_rewarded_in_both_reply_formats(reply_format, form, tmp_path):
    rows = [HUMAN_EVAL, HUMAN_EVAL | {"prompt": STUB + "  # again"}]
    env = {"name": "code", "data": write_rows(tmp_path, rows)}
    right, wrong = "    twice = len('||') * x\n    return twice + x", "    y = x\n    return y"
    for draft, body, reward in ((wrong, right, 1), (right, wrong, 0)):
        reply = form.replace("DRAFT", f"```python\n{draft}\n```").replace("BODY", body)
        (episode,) = play_chat([reply], env, format=reply_format, max_turns=1, max_tokens=500)
        assert (episode.turns[0].rewards, episode.success) == ([reward], bool(reward))


@needs_bubblewrap
def test_a_future_import_may_lead_the_code_beside_the_usual_imports(tmp_path):
    row = {"problem": "?", "tests": {"fn_name": "f", "inputs": [["a1b22"]], "outputs": [2]}}
    code = "from __future__ import annotations\ndef f(x: Unknown): return len(re.findall('[0-9]+', x))"
    assert task(tmp_path, row).step(code)[1] == 1


@needs_bubblewrap
@pytest.mark.slow
def test_real_solutions_come_through_unchanged(data):
    def same(program, reference):
        return ast.dump(ast.parse(program)) == ast.dump(ast.parse(reference))

    form = "For:\n```\n1 2\n```\nuse ```python\n{}\n```\nUsage:\n```python\nprint({}(1, 2))\n```"
    file = data / "humaneval/HumanEval.jsonl.gz"
    rows = {row["prompt"].strip(): row for row in map(json.loads, gzip.decompress(file.read_bytes()).splitlines())}
    env = Code(str(file))
    for problem in env.train + env.val:
        row = rows.pop(problem.signature)
        body = row["canonical_solution"]
        whole = row["prompt"] + body
        for reply in (whole, body, body.strip(), *(form.format(code, row["entry_point"]) for code in (whole, body))):
            assert same(program_in(reply, problem), whole), (row["task_id"], reply)
    assert not rows


@needs_bubblewrap
@pytest.mark.slow
@pytest.mark.parametrize(("imported", "name"), [("triple", "triple"), ("*", "triple"), ("triple as f", "f")])
def test_tests_may_import_the_solution(imported, name, tmp_path):
    row = {"question": "?", "test": f"from solution import {imported}\ndef test_it():\n    assert {name}(2) == 6"}
    assert [task(tmp_path, row).step(f"def triple(x): return {n} * x")[1] for n in (3, 2)] == [1, 0]
