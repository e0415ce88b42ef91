"""YAML as configs need it: `1e-6` is a number, a repeated key is refused, and an error names its line and the fix."""

import re
from typing import Any

import yaml

from fastragen.errors import UserError


def parse_yaml(source: str | bytes, origin: str) -> Any:
    """Parse YAML, with errors that name its `origin`. PyYAML decodes bytes itself, as UTF-8 or UTF-16."""
    try:
        return yaml.load(source, _Loader)
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":  # it was decoded, and holds a character that YAML forbids
            raise UserError(f"{origin} is not valid YAML: {error}") from None
        number = len(source[: error.position + 1].splitlines())
        raise UserError(f"{origin}, line {number}, is not valid UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {_explained(str(error.problem))}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {_explained(str(error))}") from None


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _explained(problem: str) -> str:
    """Add the likely fix. PyYAML quotes a value that begins with * or !, which may be a password, so that is cut."""
    problem = re.sub(r"""(alias|anchor|tag|handle|:) ['"].*""", r"\1", problem).rstrip(":")
    if "'\\t'" in problem:
        return f"{problem}. Indent with spaces, not tabs."
    if problem.endswith(("alias", "tag", "handle", "got '{'")):
        return f"{problem}. Put the value in quotes if it is text that begins with * or !, or holds ${{NAME}}."
    return f"{problem}."


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"{key.value!r} is already set on line {lines[key.value]}; merge the two"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """Read an integer in base 10. YAML 1.1 would read 0100 as 64, and 1:30 as 90."""
    if ":" in node.value:
        return node.value
    return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader` would read as numbers."""


for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
