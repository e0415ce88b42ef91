"""Pairs of input and output, in the layouts of APPS, TACO, DeepCoder, LiveCodeBench and CodeContests."""

import base64
import json
import pickletools
import re
import zlib
from typing import Any, NamedTuple

from fastragen.data.cells import unpacked
from fastragen.envs.code.collect import CannotRun

_PACKED = re.compile(r"eJ[A-Za-z0-9+/]+=*")  # zlib's header, in base64
_LARGEST_UNPACKED = 2**30


class Case(NamedTuple):
    function: str | None  # if None, a program reads `given` and prints `expected`
    given: Any
    expected: Any


def decompressed(cell: Any) -> Any:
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


def function_in(metadata: Any) -> str | None:
    """Return the function that a row's or a test's `metadata` names."""
    metadata = unpacked(metadata)
    return metadata.get("func_name") if isinstance(metadata, dict) else None


def read_cases(tests: Any, function: str | None, starter_code: str) -> list[Case]:
    """Read a list of tests, or an object of parallel lists. `function` is the one that the row names, if any."""
    if isinstance(tests, dict):
        tests = _from_parallel_lists(tests)
    cases = []
    for test in tests:
        name = test.get("fn_name") or function_in(test.get("metadata")) or function
        if not name and test.get("testtype") == "functional":
            name = _only_function(starter_code)
        given = test["input"]
        expected = test["output"]
        if not name:
            cases.append(Case(None, _lines(given), _lines(expected)))
        elif isinstance(given, str):  # LiveCodeBench has a line of JSON for each argument
            arguments = [_value(line) for line in given.split("\n") if line.strip()]
            cases.append(Case(name, arguments, [_value(expected) if isinstance(expected, str) else expected]))
        else:  # TACO mostly wraps the result in a list, but not always
            unwrapped = expected if isinstance(expected, list) and len(expected) == 1 else []
            cases.append(Case(name, [_with_integer_keys(argument) for argument in given], [expected, *unwrapped]))
    return cases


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
