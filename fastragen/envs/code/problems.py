"""Read programming problems, as HumanEval, MBPP, APPS, TACO, DeepCoder, LiveCodeBench and CodeContests lay them out."""

import ast
import base64
import json
import logging
import pickletools
import re
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastragen.data.cells import is_blank, unpacked
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.code.sandbox import LARGEST_OUTPUT
from fastragen.envs.code.script import Assertions, CannotRun, read_script

_QUESTIONS = "problem", "question", "text", "prompt", "description", "question_content", "content"
_TESTS = "tests", "input_output", "test_list", "test"
# CodeContests and LiveCodeBench divide a problem's tests among such columns.
_PARTS_OF_TESTS = "public_tests", "private_tests", "generated_tests", "public_test_cases", "private_test_cases"
_MOST_DIGITS = 100_000

_PACKED = re.compile(r"eJ[A-Za-z0-9+/]+=*")  # zlib's header, in base64
_LARGEST_UNPACKED = 2**30


class Pair(NamedTuple):
    """A test that is an input and its expected output. For a function, `expected` lists the results that pass."""

    function: str | None  # if None, a program reads `given` and prints `expected`
    given: Any
    expected: Any


class Problem(NamedTuple):
    question: str
    preamble: str  # runs before the submission
    tests: Assertions | list[Pair]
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
    """Read a table's problems, and leave out those with no usable test. `question` and `tests` name columns."""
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
    """A row's optional cells, by any spelling of their columns' names."""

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
        value = unpacked(_decompressed(self.get(column)))
        is_broken_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
        return (self.nested(column) if is_broken_json else value) or []  # `nested` says what is wrong with it


def _problem(cells: _Cells, question: str, columns: list[str], max_tests: int) -> Problem:
    start = cells.text("starter_code")
    pairs = []
    for column in columns:
        tests = cells.tests(column)
        if isinstance(tests, str) and len(columns) == 1:
            return _script(cells, question, tests.strip())
        if isinstance(tests, list) and tests and all(isinstance(test, str) for test in tests):
            return _listed_assertions(cells, question, [test for name in columns for test in cells.tests(name)])
        try:
            pairs += _read_pairs(tests, _function_in(cells.get("metadata")), start)
        except CannotRun:
            raise
        except (LookupError, TypeError, ValueError, AttributeError):
            raise cells.row.error(
                f'{column!r} must be Python with assertions, or a list of {{"input": …, "output": …}}, '
                f"not {tests!r:.60}."
            ) from None
    sizes = [(len(str(pair.given)), pair) for pair in pairs if len(str(pair.expected)) <= LARGEST_OUTPUT // 4]
    # The shortest tests are often the examples in the question.
    pairs = [pair for _, pair in sorted(sizes, key=lambda sized: sized[0])[-max_tests:]]
    if not pairs or pairs[0].function is None:
        return Problem(f"{question}\n\nWrite a program that reads standard input and prints the result.", "", pairs)
    request = f"Complete this:\n```python\n{start}\n```" if start else f"Write the function {pairs[0].function}."
    return Problem(f"{question}\n\n{request}", "", pairs, _signature(start))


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


def _decompressed(cell: Any) -> Any:
    """Return the JSON text of tests that LiveCodeBench has pickled and compressed. Other cells are unchanged."""
    if not isinstance(cell, str) or not _PACKED.fullmatch(cell):
        return cell
    try:
        stream = zlib.decompressobj()
        data = stream.decompress(base64.b64decode(cell), _LARGEST_UNPACKED)
        if stream.unconsumed_tail:
            raise ValueError(f"the limit is {_LARGEST_UNPACKED >> 20:,} MiB")
        # Unpickling would run any code that the file holds, so the text is only picked out.
        return max((value for _, value, _ in pickletools.genops(data) if isinstance(value, str)), key=len)
    except (ValueError, zlib.error) as error:
        raise CannotRun(f"they are compressed, and cannot be unpacked ({error})") from None


def _function_in(metadata: Any) -> str | None:
    """Return the function that a row's or a test's `metadata` names."""
    metadata = unpacked(metadata)
    return metadata.get("func_name") if isinstance(metadata, dict) else None


def _read_pairs(tests: Any, function: str | None, starter_code: str) -> list[Pair]:
    """Read a list of tests, or an object of parallel lists. `function` is the one that the row names, if any."""
    if isinstance(tests, dict):
        tests = _from_parallel_lists(tests)
    pairs = []
    for test in tests:
        name = test.get("fn_name") or _function_in(test.get("metadata")) or function
        if not name and test.get("testtype") == "functional":
            name = _only_function(starter_code)
        given = test["input"]
        expected = test["output"]
        if not name:
            pairs.append(Pair(None, _lines(given), _lines(expected)))
        elif isinstance(given, str):  # LiveCodeBench has a line of JSON for each argument
            arguments = [_value(line) for line in given.split("\n") if line.strip()]
            pairs.append(Pair(name, arguments, [_value(expected) if isinstance(expected, str) else expected]))
        else:  # TACO mostly wraps the result in a list, but not always
            unwrapped = expected if isinstance(expected, list) and len(expected) == 1 else []
            pairs.append(Pair(name, [_with_integer_keys(argument) for argument in given], [expected, *unwrapped]))
    return pairs


def _from_parallel_lists(tests: dict[str, Any]) -> list[dict[str, Any]]:
    inputs, outputs = (tests["inputs"], tests["outputs"]) if "inputs" in tests else (tests["input"], tests["output"])
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise TypeError
    if len(inputs) != len(outputs):
        raise CannotRun(f"there are {len(inputs)} inputs and {len(outputs)} outputs")
    return [tests | {"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)]


def _only_function(starter_code: str) -> str:
    names = re.findall(r"(?m)^[ \t]*def +([^\W_]\w*)", starter_code)
    if len(names) != 1:
        raise CannotRun("they call a function, but no fn_name, metadata.func_name or starter_code says which")
    return names[0]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise CannotRun(f"a function's argument or result must be JSON, not {text!r:.60}") from None


def _with_integer_keys(argument: Any) -> Any:
    """Undo JSON's turning of integer keys into strings, as the judges of APPS and TACO do."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]*", key) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _lines(text: Any) -> str:
    if text is None or isinstance(text, dict):
        raise TypeError
    return "\n".join(map(str, text)) + "\n" if isinstance(text, list) else str(text)
