"""Decide which of the names in a test script the submission supplies, and which the checker does."""

import ast
import builtins
import re
import sys

# Tests use these without importing them. Taken from the submission, they would show it the expected value.
_STANDARD = {
    "array": "array",
    "collections": "ChainMap Counter OrderedDict defaultdict deque namedtuple",
    "copy": "deepcopy",
    "datetime": "date datetime timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "math": "inf isclose isinf isnan nan pi",
}
_IMPORTS = {name: f"from {module} import {name}" for module, names in _STANDARD.items() for name in names.split()}


def names_in(tree: ast.AST, use: type) -> set[str]:
    """Return the names that a tree reads, for `ast.Load`, or assigns, for `ast.Store`."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def defined_in(tree: ast.Module) -> set[str]:
    """Return the names that are given a value anywhere in the tree."""
    names = names_in(tree, ast.Store)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


def classes_asked_for(question: str, solution: str) -> set[str]:
    """Find the classes that the reference solution defines, or the question names next to the word "class"."""
    named = re.findall(r"\b[Cc]lass (?:called |named )?[`'\"]?([A-Z]\w*)|\b([A-Z]\w*)[`'\"]? class\b", question)
    return {before or after for before, after in named} | set(re.findall(r"^class (\w+)", solution, re.M))


def divide_names(tests: ast.Module, entry: str, solution: str) -> tuple[list[str], str]:
    """Return the names that the submission supplies, and the imports that supply the rest.

    Built-ins and the standard library are the checker's own, unless the problem says that its solution defines them.
    """
    used = names_in(tests, ast.Load)
    asked_for = used & {entry, *re.findall(r"^(?:def|class) +(\w+)", solution, re.M)}
    unknown = used - defined_in(tests) - set(vars(builtins)) - asked_for
    called = {
        node.func.id for node in ast.walk(tests) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    modules = {name: f"import {name}" for name in (unknown & sys.stdlib_module_names) - called}
    imports = _IMPORTS | modules | _imports_of(solution)
    wanted = (asked_for - _defined_classes(tests)) | (unknown - set(imports))
    if not wanted:  # so it is the function asked for that has a standard name
        wanted = unknown & called
    return sorted(wanted), "".join(f"{imports[name]}\n" for name in sorted(unknown - wanted))


def _defined_classes(tests: ast.Module) -> set[str]:
    return {node.name for node in tests.body if isinstance(node, ast.ClassDef)}


def _imports_of(solution: str) -> dict[str, str]:
    """Find what the reference solution imports from the standard library, by the name that each gets."""
    imports = {}
    for module, items in re.findall(r"^(?:from ([\w.]+) +)?import +([\w, ]+)", solution, re.M):
        for words in filter(None, map(str.split, items.split(","))):
            if (module or words[0]).partition(".")[0] in sys.stdlib_module_names:
                statement = f"import {' '.join(words)}"
                imports[words[-1]] = f"from {module} {statement}" if module else statement
    return imports
