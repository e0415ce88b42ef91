"""Turn a test script into the checker's steps: find the tests that a runner would, and which statements count."""

import ast
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

from fastragen.envs.code.names import classes_asked_for, divide_names, names_in
from fastragen.envs.code.operators import mark_operators

_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


class Assertions(NamedTuple):
    setup: str  # runs before the submission's names are taken
    wanted: list[str]  # the names that the submission supplies
    steps: list[tuple[str, bool]]  # each statement, and whether it counts as a test


class CannotRun(ValueError):
    """The tests hold one that the checker cannot run. Leaving it out would reward solutions that fail it."""


def read_script(script: str, question: str, stub: str, entry: str, solution: str) -> Assertions:
    """Read assertions at the top level, in test functions or in HumanEval's `check(candidate)`.

    `solution` is the reference, if any.
    """
    tests = ast.parse(script)
    tests.body = _without_runner(tests.body)
    collected = _calls_of_tests(tests)
    tests.body += collected
    classes = classes_asked_for(question, solution)
    checks = [node for node in tests.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    if entry and checks and checks[0].args.args:
        alias = checks[0].args.args[0].arg
        others = [node for node in tests.body if node is not checks[0] and "check" not in names_in(node, ast.Load)]
        tests.body = [*others, *ast.parse(f"{alias} = {entry}").body, *checks[0].body]
        _, imports = divide_names(tests, entry, solution)
        wanted = sorted(names_in(ast.parse(entry), ast.Load))  # LeetCode's entry is `Solution().method`
        subjects = {*wanted, alias}
        classes = subjects if entry in classes else set()
    else:
        wanted, imports = divide_names(tests, entry, solution)
        subjects = set(wanted)
        classes &= subjects
    counted = _which_are_tests(tests.body, subjects, collected)
    sources = [ast.unparse(node) for node in mark_operators(tests, subjects, classes).body]
    for source in sources:
        compile(source, "tests", "exec")
    return Assertions(imports + stub, wanted, list(zip(sources, counted, strict=True)))


def _which_are_tests(statements: list[ast.stmt], supplied: set[str], collected: list[ast.stmt]) -> list[bool]:
    """Say of each statement whether it checks something that the submission affects: `assert True` earns nothing."""
    affected = set(supplied)
    helpers = _checking_functions(statements)
    made_from: dict[str, set[str]] = {}  # for each variable, function and class, the names in its definition
    counted = []
    for node in statements:
        read = names_in(node, ast.Load)
        is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
        defined = {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else names_in(node, ast.Store)
        for name in defined:
            made_from.setdefault(name, set()).update(read | names_in(node, ast.Store))
        uses = bool(affected & read)
        if uses:
            affected |= defined
            affected |= _within_reach(node, affected, made_from)
        calls_helper = bool(helpers & read) and not _only_passes_on(node, supplied)
        checks = node in collected or calls_helper or any(map(_is_check, ast.walk(node)))
        counted.append(uses and checks and not is_definition)
    return counted


def _checking_functions(statements: list[ast.stmt]) -> set[str]:
    """Find the functions that can fail a test, themselves or through another."""
    functions = [node for node in statements if isinstance(node, ast.FunctionDef)]
    found = {node.name for node in functions if any(map(_is_check, ast.walk(node)))}
    while callers := {node.name for node in functions if found & names_in(node, ast.Load)} - found:
        found |= callers
    return found


def _within_reach(statement: ast.stmt, affected: set[str], made_from: dict[str, set[str]]) -> set[str]:
    """Find the variables that a statement lets the submission change: its arguments, and what those refer to."""
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    waiting = [name for call in calls if affected & names_in(call.func, ast.Load) for name in names_in(call, ast.Load)]
    reached = set()
    while waiting:
        name = waiting.pop()
        if name in made_from and name not in reached:
            reached.add(name)
            waiting.extend(made_from[name])
    return reached


def _only_passes_on(statement: ast.stmt, supplied: set[str]) -> bool:
    """Whether a statement only hands a helper on, as `f(helper)` and `x = helper` do, and so checks nothing."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return bool(supplied & names_in(statement.value.func, ast.Load))
    return isinstance(statement, ast.Assign)


def _is_check(node: ast.AST) -> bool:
    """Whether this can fail a test: `assert`, `raise` or a method such as unittest's `assertRaises`."""
    return isinstance(node, ast.Assert | ast.Raise) or (
        isinstance(node, ast.Attribute) and node.attr.startswith("assert")
    )


def _without_runner(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Drop what only a test file needs: its `__main__` guard, `unittest.main()` and its import of the solution."""
    kept = []
    for node in statements:
        if isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARDS:
            kept += _without_runner(node.body)
        elif isinstance(node, ast.ImportFrom) and node.module == "solution":  # as in KodCode
            kept += ast.parse("\n".join(f"{own.asname} = {own.name}" for own in node.names if own.asname)).body
        elif not (isinstance(node, ast.Expr) and ast.unparse(node).startswith("unittest.main(")):
            kept.append(node)
    return kept


def _calls_of_tests(tests: ast.Module) -> list[ast.stmt]:
    """Return a call for each `test` function and `TestCase` method that the tests define and do not run themselves."""
    used = names_in(tests, ast.Load)
    calls: list[str] = []
    for node in tests.body:
        if isinstance(node, ast.ClassDef):
            calls += _calls_of_methods(node, node.name in used)
        elif _is_test(node) and node.name not in used:
            if isinstance(node, ast.AsyncFunctionDef) or len(node.args.args) > len(node.args.defaults):
                raise CannotRun(f"{node.name} needs pytest to run")
            calls.append(f"{node.name}()")
    return ast.parse("\n".join(calls)).body


def _calls_of_methods(case: ast.ClassDef, is_used: bool) -> Iterator[str]:
    is_case = any(ast.unparse(base).endswith("TestCase") for base in case.bases)
    for method in filter(_is_test, case.body):
        if is_case:  # `debug` runs the set-up too, and lets a failure through
            yield f"__import__('unittest').TestSuite([{case.name}({method.name!r})]).debug()"
        elif not is_used:
            raise CannotRun(f"{case.name}.{method.name} is not in a direct subclass of unittest.TestCase")


def _is_test(node: ast.stmt) -> TypeGuard[ast.FunctionDef | ast.AsyncFunctionDef]:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or not node.name.startswith("test"):
        return False
    marks = " ".join(map(ast.unparse, node.decorator_list))
    return "skip" not in marks and "expectedFailure" not in marks
