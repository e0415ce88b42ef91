"""Bring chat messages into the form that chat templates take, however they were stored."""

import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

from fastragen.data.cells import Cells, is_blank, unpacked
from fastragen.data.images.pictures import Illustrated, Picture, filled, illustrate, is_pil_image, picture_of

Message = dict[str, Any]
Messages = list[Message]
Observation = str | Messages  # what a task shows the model. Any of its texts may be `Illustrated`.
ReadImage = Callable[[Any], Picture]
_Places = deque[tuple[int, int]]  # of results: the index of the message that made each call, and its number from 1

_ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "reasoning")
_KEYS_OF_TEXT_PARTS = {"type", "text", "value", "cache_control", "citations", "annotations", "_meta"}
_read_inline_image = partial(picture_of, name="an image in the messages")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["']role["']\s*:\s*["'](?:system|user)["']""", re.S)


def is_chat(value: Any) -> bool:
    """Whether this is a message or a list of them. Parquet may hold each message as text, and CSV the whole list."""
    messages = [unpacked(item) for item in _listed(value)]
    roles = [Cells(message).get("role") if isinstance(message, dict) else None for message in messages]
    if not roles or None in roles:
        return False
    if isinstance(value, str):  # it may be a prompt or a reply that happens to be JSON
        return value.lstrip().startswith("[") and all(str(role).lower() in _ROLES for role in roles)
    return True


def is_broken_chat(value: Any) -> bool:
    """Whether this text is meant as messages, but is neither JSON nor Python, as when NumPy has printed it."""
    return isinstance(value, str) and bool(_LIST_OF_MESSAGES.match(value)) and isinstance(unpacked(value), str)


def read_messages(value: Any, read_image: ReadImage = _read_inline_image) -> Messages:
    if not is_chat(unpacked(value)):
        raise ValueError(f"chat messages must be objects with a role, not {value!r:.60}")
    return [message for item in _listed(value) for message in _messages(_fields(item), read_image)]


def read_conversation(value: Any, read_image: ReadImage = _read_inline_image) -> Messages:
    """Read messages that a model is to be shown. A template would silently skip one whose role it does not know."""
    messages = read_messages(value, read_image)
    for message in messages:
        if message["role"] not in _ROLES:
            raise ValueError(f"a message's role must be one of {', '.join(_ROLES)}, not {message['role']!r:.60}")
    return with_results_in_order(messages)


def with_results_in_order(messages: Messages) -> Messages:
    """Put each tool's result behind its call, in the order of the calls, since few templates show the ids.

    A result names its call by the id, or else one of the latest reply's by its tool. One that names none is not moved.
    """
    by_id: dict[str, _Places] = {}  # a later reply may use an id again
    by_name: dict[str, _Places] = {}
    placed: dict[tuple[int, int], Message] = {}
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            calls = message.get("tool_calls", ())
            by_id |= _places_of([call.get("id") for call in calls], index)
            by_name = _places_of([call["function"]["name"] for call in calls], index)
        places = by_id.get(str(message.get("tool_call_id"))) or by_name.get(str(message.get("name")))
        if message["role"] != "tool" or places is None:
            placed[index, 0] = message
            continue
        while len(places) > 1 and places[0] in placed:
            places.popleft()
        if places[0] in placed:
            raise ValueError(f"message {index + 1} is a second result of one tool call")
        placed[places[0]] = message
    in_order = sorted(placed)
    for (_, earlier), (index, number) in pairwise(in_order):
        if number > earlier + 1:
            raise ValueError(f"call {earlier + 1} of message {index + 1} has no result, though a later call has")
        if earlier and not number and messages[index]["role"] == "tool":
            raise ValueError(f"message {index + 1} is a tool's result, but no call has its tool_call_id")
    return [placed[place] for place in in_order]


def _places_of(labels: Sequence[Any], index: int) -> dict[str, _Places]:
    """Given the id or the name of each call in the message at this index, return where their results belong."""
    places: dict[str, _Places] = {}
    for number, label in enumerate(labels, 1):
        if label is not None:
            places.setdefault(str(label), deque()).append((index, number))
    return places


def as_messages(observation: Observation) -> Messages:
    return [{"role": "user", "content": observation}] if isinstance(observation, str) else list(observation)


def as_text(observation: Observation) -> str:
    """Return what the model is to reply to: the last messages, back to the last of another role."""
    messages = as_messages(observation)
    latest = list(takewhile(lambda message: message["role"] == messages[-1]["role"], reversed(messages)))
    return joined((message["content"] for message in reversed(latest)), "\n")


def joined(items: Iterable[str | Picture], separator: str = "") -> str:
    """Join texts as `str.join` does, but keep any images in or among them."""
    parts: list[Any] = list(items)
    if any(isinstance(part, Illustrated | Picture) for part in parts):
        return illustrate(parts, separator)
    return separator.join(parts)


def is_image(value: Any) -> bool:
    """Whether a task or a tool has returned a PIL image. Nothing that JSON can hold is one."""
    return not isinstance(value, str | int | float | dict | list | None) and is_pil_image(value)


def pictures_of(observation: Observation) -> list[Picture]:
    texts = [message["content"] for message in as_messages(observation)]
    return [picture for text in texts if isinstance(text, Illustrated) for picture in text.pictures]


def with_pictures(messages: Messages, pictures: Sequence[Picture]) -> Messages:
    """Put images at the places that the messages mark. If they mark none, the images lead the user's first message.

    Messages that have images of their own and mark no place stay as they are.
    """
    texts = [message["content"] for message in messages]
    if (placed := filled(texts, pictures)) is None:
        if pictures_of(messages):
            return messages
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        placed = [joined([*pictures, text]) if index == first else text for index, text in enumerate(texts)]
    return [message | {"content": text} for message, text in zip(messages, placed, strict=True)]


def illustrated(value: Any, name: str) -> str | None:
    """Read a PIL image, or a list of texts, images or a message's parts. Return None if `value` holds no image."""
    items = value if isinstance(value, list | tuple) else [value]
    if not any(is_image(item) or _is_image_part(item) for item in items):
        return None
    return joined(_part(item, partial(picture_of, name=name)) for item in items)


def opening_messages(instruction: str, observation: Observation) -> Messages:
    """Return a conversation's first messages. The instruction is the system message, or leads the one that it has."""
    messages = as_messages(observation)
    if not instruction:
        return messages
    if messages[0]["role"] == "system":
        instruction = joined([instruction, messages.pop(0)["content"]], "\n\n")
    return [{"role": "system", "content": instruction}, *messages]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return tools' definitions in OpenAI's form, or None if `value` is something else, such as their names."""
    tools = [without_nulls(unpacked(tool), but=("default",)) for tool in _listed(value)]
    if not tools or not all(isinstance(tool, dict) and tool.keys() & {"function", "parameters"} for tool in tools):
        return None
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def without_nulls(value: Any, but: Collection[str] = ()) -> Any:
    """Drop the keys whose value is null, `but` for these. Parquet gives each object the keys of all others as nulls."""
    if not isinstance(value, dict):
        return [without_nulls(item, but) for item in value] if isinstance(value, list) else value
    return {key: without_nulls(item, but) for key, item in value.items() if item is not None or key in but}


def _listed(value: Any) -> list[Any]:
    value = unpacked(value)
    if is_blank(value):
        return []
    return value if isinstance(value, list) else [value]


def _fields(value: Any) -> dict[str, Any]:
    """Return an object's fields, without the nulls that Parquet puts for those it lacks."""
    if not isinstance(fields := unpacked(value), dict):
        raise ValueError(f"a tool call or a message's part must be an object, not {value!r:.60}")
    return {key.lower(): field for key, field in fields.items() if field is not None}


def _messages(message: Message, read_image: ReadImage) -> Messages:
    """Return the message with text as its content, behind a message for each tool's result that it held as a part."""
    role = message["role"].lower()
    calls = _listed(message.pop("tool_calls", None)) + _listed(message.pop("function_call", None))
    content = message.get("content", "")
    results = []
    if _has_parts(content, is_result=role == "tool"):
        texts = []
        for part in map(_fields, content):
            kind = part.get("type")
            if kind == "tool_use":
                calls.append(part)
            elif kind == "tool_call":  # LLaMA-Factory's, whose value is JSON
                calls += _listed(part.get("value", part))
            elif kind == "tool_result":
                result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content", "")}
                results += _messages(result, read_image)
            elif kind in ("thinking", "reasoning"):
                reasoning = part.get(kind) or _part(part, read_image)
                message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
            else:
                texts.append(_part(part, read_image))
        content = joined(texts)
    elif (with_images := illustrated(content, "an image in the messages")) is not None:
        content = with_images
    elif not isinstance(content, str):  # what a tool returned
        content = json.dumps(content, ensure_ascii=False)
    message |= {"role": role, "content": content}
    if images := _listed(message.pop("images", None)):  # as Ollama has them
        (message,) = with_pictures([message], list(map(read_image, images)))
    if calls:
        message["tool_calls"] = [_call(_fields(call)) for call in calls]
    return results if results and not content else [*results, message]


def _part(part: Any, read_image: ReadImage) -> str | Picture:
    if is_image(part):
        return read_image(part)
    if _is_image_part(part):
        source = next(filter(None, map(part.get, ("image", "image_url", "url", "path", "source", "value"))), None)
        is_anthropics = isinstance(source, dict) and source.get("data")
        return read_image(f"data:;base64,{source['data']}" if is_anthropics else source)  # type: ignore[index]
    text = part.get("text", part.get("value")) if isinstance(part, dict) else part
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if isinstance(text, str) and (kind in (None, *_TEXT_PARTS) or "text" in part):
        return text
    if kind in _TEXT_PARTS:
        raise ValueError(f"a part of the type {kind!r} must have its words under 'text', and this is {part!r:.60}")
    found = f"the part {part!r:.60}" if kind is None else f"a part of the type {kind!r}"
    raise ValueError(f"a message has {found}, and only text and images can be used")


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_PARTS


def _has_parts(content: Any, is_result: bool) -> bool:
    """Whether this is a list of a message's parts. A tool may also return records that have a `type` or a `text`."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return False
    if is_result:
        return any(map(_is_image_part, content)) or (bool(content) and all(map(_is_text_part, content)))
    return all(part.keys() & {"type", "text"} for part in content)


def _is_text_part(part: dict[str, Any]) -> bool:
    return part.get("type") in _TEXT_PARTS and without_nulls(part).keys() <= _KEYS_OF_TEXT_PARTS


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, but with its arguments as an object, as inference servers render them."""
    function = _fields(call["function"]) if "function" in call else call
    arguments = function.get("arguments") or function.get("input") or function.get("parameters") or {}
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": unpacked(arguments)}}
