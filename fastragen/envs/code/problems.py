"""Programming problems, from the formats of HumanEval, MBPP, DeepCoder, TACO, LiveCodeBench and CodeContests."""

import ast
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastragen.data.cells import is_blank, unpacked
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.code.cases import Case, decompressed, function_in, read_cases
from fastragen.envs.code.collect import CannotRun
from fastragen.envs.code.sandbox import LARGEST_OUTPUT
from fastragen.envs.code.script import Assertions, read_script

_QUESTIONS = "problem", "question", "text", "prompt", "description", "question_content", "content"
_TESTS = "tests", "input_output", "test_list", "test"
# CodeContests and LiveCodeBench divide a problem's tests among such columns.
_PARTS_OF_TESTS = "public_tests", "private_tests", "generated_tests", "public_test_cases", "private_test_cases"
_MOST_DIGITS = 100_000


class Problem(NamedTuple):
    question: str
    preamble: str  # runs before the submission
    tests: Assertions | list[Case]
    signature: str = ""  # code that ends in the function asked for, for a reply that gives only the body

    @property
    def family(self) -> str:
        return self.question

    @property
    def names(self) -> tuple[str, ...]:
        """What a submission may define to be tested. There are none for a program that reads its input."""
        if isinstance(self.tests, Assertions):
            return tuple(self.tests.wanted)
        function = self.tests[0].function
        return (function, "Solution") if function else ()


@contextmanager
def long_integers() -> Iterator[None]:
    """Raise Python's limit of 4,300 digits for converting between integers and text, which tests' values may pass."""
    usual = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(usual and max(usual, _MOST_DIGITS))  # 0 means no limit
    try:
        yield
    finally:
        sys.set_int_max_str_digits(usual)


def read_problems(table: Table, question: str | None, tests: str | None, max_tests: int) -> list[Problem]:
    question = table.column("question_column", question, *_QUESTIONS)
    parts = [] if tests or table.find(*_TESTS) else list(filter(None, map(table.find, _PARTS_OF_TESTS)))
    columns = parts or [table.column("tests_column", tests, *_TESTS)]
    unusable = []

    def read(row: Row) -> Problem:
        try:
            problem = _problem(_Cells(table, row), row.text(question), columns, max_tests)
        except (SyntaxError, RecursionError) as error:
            raise row.error(f"its tests are not valid Python: {error}.") from None
        except CannotRun as error:
            raise row.error(f"its tests cannot be run: {error}.") from None
        if not problem.tests:
            unusable.append(row)
        return problem

    with warnings.catch_warnings(action="ignore"):  # about escapes in the tests' strings
        problems = [problem for problem in table.each(read) if problem.tests]
    if not problems:
        raise unusable[0].error(f"{columns[0]!r} holds no tests, and nor does any other row.")
    if unusable:
        message = "%d rows of %s, such as %s, have no tests within the size limit, and are left out."
        logging.getLogger(__name__).warning(message, len(unusable), table.source, unusable[0].place)
    return problems


class _Cells(NamedTuple):
    table: Table
    row: Row

    def get(self, name: str) -> Any:
        column = self.table.find(name)
        return None if column is None or is_blank(self.row.cells.get(column)) else self.row.cells[column]

    def text(self, name: str) -> str:
        return "" if self.get(name) is None else self.row.text(str(self.table.find(name)))

    def nested(self, name: str) -> Any:
        return None if self.get(name) is None else self.row.nested(str(self.table.find(name)))

    def tests(self, column: str) -> Any:
        """Return a script, or else the list or object that the cell holds."""
        value = unpacked(decompressed(self.get(column)))
        is_broken_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
        return (self.nested(column) if is_broken_json else value) or []  # `nested` says what is wrong with it


def _problem(cells: _Cells, question: str, columns: list[str], max_tests: int) -> Problem:
    start = cells.text("starter_code")
    cases = []
    for column in columns:
        tests = cells.tests(column)
        if isinstance(tests, str) and len(columns) == 1:
            return _script(cells, question, tests.strip())
        if isinstance(tests, list) and tests and all(isinstance(test, str) for test in tests):
            return _listed_assertions(cells, question, [test for name in columns for test in cells.tests(name)])
        try:
            cases += read_cases(tests, function_in(cells.get("metadata")), start)
        except CannotRun:
            raise
        except (LookupError, TypeError, ValueError, AttributeError):
            raise cells.row.error(
                f'{column!r} must be Python with assertions, or a list of {{"input": …, "output": …}}, '
                f"not {tests!r:.60}."
            ) from None
    sizes = [(len(str(case.given)), case) for case in cases if len(str(case.expected)) <= LARGEST_OUTPUT // 4]
    # The shortest tests are often the examples in the question.
    cases = [case for _, case in sorted(sizes, key=lambda pair: pair[0])[-max_tests:]]
    if not cases or cases[0].function is None:
        return Problem(f"{question}\n\nWrite a program that reads standard input and prints the result.", "", cases)
    request = f"Complete this:\n```python\n{start}\n```" if start else f"Write the function {cases[0].function}."
    return Problem(f"{question}\n\n{request}", "", cases, _signature(start))


def _listed_assertions(cells: _Cells, question: str, tests: list[str]) -> Problem:
    imports = cells.nested("test_imports") or []
    script = "\n".join([*imports, cells.text("test_setup_code"), *map(str.strip, tests)])
    # MBPP's text does not name the function, so its first test is shown.
    return _script(cells, f"{question}\nIt must pass tests such as:\n{tests[0]}", script)


def _script(cells: _Cells, question: str, script: str) -> Problem:
    """Read a problem whose tests are Python."""
    entry = cells.text("entry_point")
    shown = _code_at_end(question)
    stub = ""
    if entry and _is_python(question):
        shown = question
        stub = question + "\n"
        question = f"Complete this function.\n```python\n{question}\n```"
    tests = read_script(script, question, stub, entry, cells.text("code"))
    if not any(is_test for _, is_test in tests.steps):
        raise cells.row.error(
            "no assertion in its tests checks what the function asked for returns, raises or changes."
        )
    # Of code below prose, only the imports are run, as its function may be a faulty one that is to be mended.
    imports = [node for node in ast.parse(shown).body if isinstance(node, ast.Import | ast.ImportFrom)]
    standard = [text for text in map(ast.unparse, imports) if text.split()[1] in sys.stdlib_module_names]
    is_unfinished = bool(stub) or shown.endswith(('"""', "'''"))
    return Problem(question, stub or "\n".join(standard), tests, _signature(shown) if is_unfinished else "")


def _code_at_end(question: str) -> str:
    """Return the Python that a question ends in, as MHPP's do."""
    start = re.search(r"(?m)^(from \S+ import|import|def|class) ", question)
    return question[start.start() :] if start and _is_python(question[start.start() :]) else ""


def _signature(code: str) -> str:
    return code if re.search(r"(?m)^[ \t]*(async +)?def ", code) else ""


def _is_python(text: str) -> bool:
    try:
        return any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in ast.parse(text).body)
    except (SyntaxError, ValueError):
        return False
