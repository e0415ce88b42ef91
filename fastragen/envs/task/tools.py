"""Python functions as tools: their schemas, their arguments and what the model is shown of their results."""

import ast
import inspect
import json
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from fastragen.config.objects import name_of
from fastragen.data.images.pictures import picture_of
from fastragen.data.messages import illustrated, is_image, joined
from fastragen.envs.task.awaiting import TookTooLong, awaited
from fastragen.envs.task.tool_servers import ToolServer
from fastragen.episode import ToolCall
from fastragen.errors import UserError, first_line
from fastragen.redaction import without_secrets

_IMAGE_NAME = "an image in a tool's result"
_LONGEST_ERROR = 2000


@dataclass(frozen=True)
class Output:
    text: str
    failed: bool = False
    # Only a tool that is a step of its task gives these.
    reward: float | None = None
    ends_episode: bool = False
    success: bool | None = None


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]
    function: Callable[[dict[str, Any]], Any]  # of the arguments that the model wrote
    is_concurrent: bool  # it runs off the main thread, together with the turn's other such calls
    is_a_step: bool = False  # of the task itself, so that an exception is the task's failure and not the model's
    gives_images: bool = False  # by its type hint
    server: ToolServer | None = None  # that runs it. Then an exception or a time-out is not the model's failure either

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    @property
    def can_fail_its_episode(self) -> bool:
        return self.is_a_step or self.server is not None

    def overdue(self, timeout: float) -> TimeoutError:
        """Return the I/O error for a call that its server has not answered in time."""
        assert self.server is not None
        return TimeoutError(
            f"{self.server.name} did not answer a call of {self.name} within rollout.env_timeout ({timeout:g} s)."
        )

    def run(self, arguments: dict[str, Any], timeout: float) -> tuple[Output, float]:
        """Return the output, which may tell the model of an error, and the seconds that it took."""
        started = time.perf_counter()
        try:
            output = _as_output(awaited(self.function(deepcopy(arguments)), timeout))
        except Exception as error:
            if self.server is not None and isinstance(error, TookTooLong):
                raise self.overdue(timeout) from None
            if self.can_fail_its_episode:
                raise
            output = timed_out(timeout) if isinstance(error, TookTooLong) else _explained(error)
        return output, time.perf_counter() - started


def tool_of(function: Any, is_independent: bool) -> Tool:
    """Make a tool of a function. One that shares a task's state is not independent, so runs in turn unless async."""
    if isinstance(function, Tool):
        return function
    if not inspect.isroutine(inspect.unwrap(function)) or isinstance(function, partial):
        raise UserError(f"A tool must be a function or a method, and {name_of(function)} is not.")
    schema, arguments_model = _described(getattr(function, "__func__", function), inspect.ismethod(function))
    is_concurrent = is_independent or inspect.iscoroutinefunction(function)
    gives_images = "PIL." in repr(get_type_hints(function).get("return"))
    return Tool(schema, partial(_call, function, arguments_model), is_concurrent, gives_images=gives_images)


def offered_tools(info: Mapping[str, Any]) -> list[Tool] | None:
    """Return the tools in what a task's `reset` gave, or None if it uses that key for something else."""
    offered = info.get("tools", ())
    if not isinstance(offered, list | tuple) or not all(callable(item) or isinstance(item, Tool) for item in offered):
        return None
    return [tool_of(item, is_independent=False) for item in offered]


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if (first := named.setdefault(tool.name, tool)) is not tool:
            remedies = [
                f" {own.server.name} has one, which `only` can leave out." for own in (first, tool) if own.server
            ]
            raise UserError("".join([f"Two tools are named {tool.name}. Rename one of them.", *remedies]))
    return named


def error_output(text: str) -> Output:
    return Output(without_secrets(text)[:_LONGEST_ERROR], failed=True)


def timed_out(timeout: float) -> Output:
    return Output(f"Error: the tool did not return within {timeout:g} s.", failed=True)


def typed_call(text: str, schemas: Sequence[dict[str, Any]]) -> ToolCall | None:
    """Read a call that a person wrote as in Python, such as `add(1, b=2)`. Return None for any other text."""
    parameters = {s["function"]["name"]: s["function"]["parameters"].get("properties", {}) for s in schemas}
    name, opening, rest = text.strip().partition("(")
    if name not in parameters:
        return None
    try:
        call = ast.parse(f"f{opening}{rest}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return None
        names = list(parameters[name])[: len(call.args)]
        nodes = dict(zip(names, call.args, strict=True)) | {str(item.arg): item.value for item in call.keywords}
        return ToolCall(name, json.loads(json.dumps({key: ast.literal_eval(node) for key, node in nodes.items()})))
    except (SyntaxError, ValueError, TypeError):
        return None


class _BadArguments(Exception):
    pass


def _call(function: Callable[..., Any], model: type[BaseModel], arguments: dict[str, Any]) -> Any:
    try:
        checked = model.model_validate(arguments)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        raise _BadArguments(f"wrong arguments. {'; '.join(faults)}") from None
    values = {str(field.alias): getattr(checked, name) for name, field in model.model_fields.items()}
    # A 2 stays a 2 where a float is asked for, as it would if the function were called directly.
    is_number = {name: type(given) is int and type(values[name]) is float for name, given in arguments.items()}
    return function(**{name: given if is_number[name] else values[name] for name, given in arguments.items()})


def _as_output(result: Any) -> Output:
    if isinstance(result, Output):
        return result
    if isinstance(result, BaseModel):
        return Output(result.model_dump_json())
    items = result if isinstance(result, list | tuple) else [result]
    if _has_pixels(items) and all(isinstance(item, str) or is_image(item) or _is_a_part(item) for item in items):
        return Output(illustrated(items, _IMAGE_NAME) or "")
    if _has_pixels(items):
        return Output(_json_with_images(result))
    return Output(
        json.dumps(result, ensure_ascii=False, default=str) if isinstance(result, dict | list) else str(result)
    )


def _has_pixels(value: Any) -> bool:
    """Only real ones count: a search may well return records that say {"type": "image", "url": …}."""
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return is_image(value) or any(map(_has_pixels, members))


def _is_a_part(item: Any) -> bool:
    """Whether it is a part of a chat message, with nothing else to lose."""
    return isinstance(item, dict) and item.get("type") in ("text", "image") and item.keys() == {"type", item["type"]}


def _json_with_images(result: Any) -> str:
    marker = uuid.uuid4().hex
    pictures = []

    def write(value: Any) -> str:
        if not is_image(value):
            return str(value)
        pictures.append(picture_of(value, _IMAGE_NAME))
        return marker

    first, *rest = json.dumps(result, ensure_ascii=False, default=write).split(f'"{marker}"')
    return joined([first, *map(joined, zip(pictures, rest, strict=True))])


def _explained(error: Exception) -> Output:
    kind = "Error" if isinstance(error, _BadArguments) else f"Error: {type(error).__name__}"
    return error_output(f"{kind}: {error}")


@lru_cache(maxsize=256)
def _described(function: Callable[..., Any], is_method: bool) -> tuple[dict[str, Any], type[BaseModel]]:
    """Return the schema, which is the one that transformers and TRL show, and a model that checks the arguments."""
    from transformers.utils.chat_template_utils import DocstringParsingException, get_json_schema

    name = name_of(function)
    if not (description := inspect.getdoc(function)):
        raise UserError(f"The tool {name} needs a docstring, which tells the model what it does.")
    try:
        model = _arguments_model(function, is_method)
        try:
            return get_json_schema(function), model
        except DocstringParsingException:  # it asks for a description of each argument
            parameters = model.model_json_schema(schema_generator=_WithoutTitles)
    except UserError:
        raise
    except Exception as error:  # resolving a hint can raise anything
        raise UserError(f"The type hints of the tool {name} make no schema: {first_line(error)}") from error
    parameters = {key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")}
    described = {"name": function.__name__, "description": description, "parameters": parameters}
    return {"type": "function", "function": described}, model


def _arguments_model(function: Callable[..., Any], is_method: bool) -> type[BaseModel]:
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for parameter in list(inspect.signature(function).parameters.values())[1 if is_method else 0 :]:
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not is_named or parameter.name not in hints:
            raise UserError(
                f"Each argument of the tool {name_of(function)} needs a name and a type hint, and `{parameter}` lacks "
                "one of them."
            )
        default: Any = ... if parameter.default is parameter.empty else parameter.default
        hint = hints[parameter.name] if default is not None else hints[parameter.name] | None
        # Under an alias, since pydantic keeps names such as `copy` for itself.
        fields[f"argument_{len(fields)}"] = hint, Field(default, alias=parameter.name)
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    return create_model(function.__name__, __config__=config, **fields)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
