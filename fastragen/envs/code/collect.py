"""Find the tests that a test runner would, and write each as a statement of its own."""

import ast
from collections.abc import Iterator
from typing import TypeGuard

from fastragen.envs.code.names import names_in

_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


class CannotRun(ValueError):
    """The tests hold one that the checker cannot run. Leaving it out would reward solutions that fail it."""


def without_runner(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Drop what only a test file needs: its `__main__` guard, `unittest.main()` and its import of the solution."""
    kept = []
    for node in statements:
        if isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARDS:
            kept += without_runner(node.body)
        elif isinstance(node, ast.ImportFrom) and node.module == "solution":  # as in KodCode
            kept += ast.parse("\n".join(f"{own.asname} = {own.name}" for own in node.names if own.asname)).body
        elif not (isinstance(node, ast.Expr) and ast.unparse(node).startswith("unittest.main(")):
            kept.append(node)
    return kept


def calls_of_tests(tests: ast.Module) -> list[ast.stmt]:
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
