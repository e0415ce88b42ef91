"""Import what a config names as `module:name` or `file.py:name`."""

import inspect
import sys
from functools import cache, reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from fastragen.errors import UserError, first_line, suggest


def import_object(reference: Any, key: str, kind: str) -> Any:
    """Import a "class" or "function", as `kind` says, unless it is given itself. Errors name the config's `key`."""
    if not isinstance(reference, str):
        return reference
    if "<" in reference or (
        reference.startswith("__main__:") and not hasattr(sys.modules["__main__"], reference.partition(":")[2])
    ):
        raise UserError(f"{key} was given as a Python object, {reference}. Give it again, or as file.py:name.")
    home, _, attribute = reference.rpartition(":")
    if not home:
        raise UserError(f"{key} is {reference!r}, but must name a {kind} as module:name or file.py:name.")
    path = Path(home).expanduser().resolve()
    if home.endswith(".py") and not path.is_file():
        raise UserError(f"{key}: there is no file {path}. A relative path starts from the current folder.")
    try:
        module = _import_file(path, path.read_bytes()) if home.endswith(".py") else _import_module(home)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{key}: importing {home} failed with {first_line(error)}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if getattr(inspect, f"is{kind}")(value)]
        raise UserError(
            f"{key}: {home} has no {kind} {attribute!r}. {suggest(attribute, names) if names else ''}"
        ) from None


def _import_module(name: str) -> ModuleType:
    make_importable(Path.cwd())  # as `python -m` would, and the installed command does not
    return import_module(name)


@cache
def _import_file(path: Path, content: bytes) -> ModuleType:
    """Import a file once, or again if it has been edited, as between two runs in a notebook."""
    make_importable(path.parent)
    spec = spec_from_file_location(f"fastragen_task_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    exec(compile(content, path, "exec", dont_inherit=True), vars(module))  # a cached .pyc can miss a quick edit
    return module


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
