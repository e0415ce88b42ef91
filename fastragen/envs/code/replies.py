"""Find the program in a reply, which may also hold prose, drafts, examples of use and their output.

A Markdown parser would miss fences that share a line with other text, and would end a block inside a Python string.
"""

import ast
import builtins
import re
import threading
import warnings
from collections.abc import Iterator
from textwrap import dedent, indent
from typing import NamedTuple

from fastragen.envs.code.names import defined_in, names_in
from fastragen.envs.code.problems import Problem

LONGEST_CODE = 100_000

_MOST_BLOCKS = 50
_PYTHON = r"(?i:py(?:thon|py)?[\d.]*)"
_FENCE = r"(?<!`)`{3,}+|(?<!~)~{3,}+"
_OPENING = re.compile(
    rf"""^[ ]*+```(?:{_PYTHON}[ ])?(?P<whole_line>[^`\n]++)```[ ]*$
    | ```{_PYTHON}[ ](?P<within_line>[^`\n]++)```
    | ^[ \t]*+(?:{_FENCE})(?P<info>[^`\n]*+)$
    | (?:{_FENCE})[ ]*+(?P<info_behind_text>[\w+]*+)[ ]*+$""",
    re.M | re.X,
)
# A string that is never closed runs to the end of the text or of its line, so that the search stays linear.
_STRING_OR_COMMENT = "|".join(
    [
        *(rf"{quote}{{3}}(?:\\.|[^\\])*?(?:{quote}{{3}}|\\?\Z)" for quote in "\"'"),
        *(rf"{quote}(?:\\.|[^{quote}\\\n])*{quote}?" for quote in "\"'"),
        r"#[^\n]*",
    ]
)
_CLOSING = re.compile(rf"{_STRING_OR_COMMENT}|(?P<fence>{_FENCE})(?P<reopens> *+{_PYTHON} *+$)?", re.M | re.S)
_READS = {"input", "stdin", "fileinput", "open", "read"}
_WRITES = {"print", "stdout", "write"}

_compiling = threading.Lock()  # `catch_warnings` is not safe in several threads at once


class _Block(NamedTuple):
    code: str
    is_marked_as_python: bool


def program_in(reply: str, problem: Problem) -> str:
    """Return the reply's last program. If it is only a function's body, the problem's signature is put above it."""
    reply = reply.encode(errors="replace").decode().replace("\r\n", "\n")
    if len(reply) <= LONGEST_CODE and not _OPENING.match(reply) and _parsed(code := _runnable(reply, problem)):
        return code  # bare code, whose strings may hold fences
    blocks = [block for block in _blocks(reply) if block.code.strip()][-_MOST_BLOCKS:]
    program = ""
    for block in blocks:
        if _is_program(block, problem, earlier=program):
            program = block.code
    if blocks and not program:
        program = ([block for block in blocks if block.is_marked_as_python] or blocks)[-1].code
    return program if len(program) > LONGEST_CODE else _runnable(program, problem)


def _blocks(reply: str) -> Iterator[_Block]:
    """Yield the text above the first fence, which may be bare code, then each block that is not in another language."""
    opening = _OPENING.search(reply)
    yield _Block(reply[: opening.start()] if opening else reply, False)
    while opening:
        position = opening.end()
        if code := opening["whole_line"] or opening["within_line"]:
            yield _Block(code.strip(), opening["within_line"] is not None)
        else:
            closing = next((match for match in _CLOSING.finditer(reply, position) if match["fence"]), None)
            language = re.search(r"[\w+]+", opening["info"] or opening["info_behind_text"] or "")
            if language is None or re.fullmatch(_PYTHON, language[0]):
                yield _Block(reply[position : closing.start() if closing else None], language is not None)
            if closing is None:
                return
            position = closing.start() if closing["reopens"] else closing.end()
        opening = _OPENING.search(reply, position)


def _is_program(block: _Block, problem: Problem, earlier: str) -> bool:
    """Whether a block tries to solve the problem. Examples of use, output and lines quoted from `earlier` do not."""
    if len(block.code) > LONGEST_CODE:
        return block.is_marked_as_python
    tree = _parsed(_runnable(block.code, problem))
    is_quoted = _bare_lines(block.code) in _bare_lines(earlier)
    if tree is None and (is_quoted or not block.is_marked_as_python or block.code.lstrip().startswith(">>>")):
        return False
    if problem.names:
        is_body = bool(problem.signature) and _is_body(block.code, may_be_a_part=bool(earlier))
        return not is_quoted and (is_body or _defines(block.code, problem.names))
    if tree is None:
        return re.search(r"\b(input|print)\(|\bstd(in|out)\b", block.code) is not None
    names = names_in(tree, ast.Load)
    used = names | {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    reads = not used.isdisjoint(_READS)
    stands_alone = names <= defined_in(tree) | vars(builtins).keys()
    return not used.isdisjoint(_WRITES) and ((reads and stands_alone) if is_quoted else (reads or stands_alone))


def _bare_lines(code: str) -> str:
    """Return the lines without indents or blank ones, each between line ends, so that only whole lines match."""
    return "\n".join(["", *filter(None, map(str.strip, code.split("\n"))), ""])


def _is_body(code: str, may_be_a_part: bool) -> bool:
    """Whether the code returns outside any function. If it may only be a part of a body, it must always return."""
    returns = r"(?m)^return\b" if may_be_a_part else r"\b(return|yield)\b"
    return re.search(returns, dedent(code)) is not None and _parsed(dedent(code)) is None


def _defines(code: str, names: tuple[str, ...]) -> bool:
    """Whether the code defines one of these at its outermost level. It need not be valid Python."""
    name = rf"(?:{'|'.join(map(re.escape, names))})\b"
    definition = rf"(?:(?:async +)?def|class) +{name}(?!\(self\b)|{name} *="
    return re.search(rf"(?m)^(?:{definition})", dedent(code)) is not None


def _runnable(code: str, problem: Problem) -> str:
    """Return the code at the indent at which it compiles, if there is one.

    A reply is stripped before a task gets it, so the first line of bare code may have lost its indent.
    """
    code = code.strip("\n")
    margins = re.findall(r"(?m)^([ \t]+)\S", code)
    restored = [code, *(margin + code for margin in ("    ", min(margins, key=len, default="")))]
    readings = [code, *map(dedent, restored)]
    tree = _parsed(code)
    is_whole = _defines(code, problem.names) or (tree is not None and not defined_in(tree).isdisjoint(problem.names))
    if problem.signature and not is_whole:
        margin = _margin_of_body(problem.signature)
        bodies = [code, margin + code, *(indent(dedent(body), margin) for body in restored)]
        readings = [f"{problem.signature}\n{body}" for body in bodies if body[:1] in (" ", "\t")]
    return next((reading for reading in dict.fromkeys(readings) if _parsed(reading)), readings[0])


def _margin_of_body(signature: str) -> str:
    """Return the indent of the last function's docstring, or else one level more than that of its `def`."""
    *_, last = re.finditer(r"(?m)^([ \t]*)(?:async +)?def ", signature)
    docstring = re.search(r""":\s*?\n([ \t]+)r?["']""", signature[last.start() :])
    return docstring[1] if docstring else last[1] + "    "


def _parsed(code: str) -> ast.Module | None:
    """Return the code's tree, if it compiles. Nothing is run."""
    with _compiling, warnings.catch_warnings(action="ignore"):
        try:
            compile(code, "reply", "exec", dont_inherit=True)  # unlike the parser, it refuses a `return` at the top
            return ast.parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
