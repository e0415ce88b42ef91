"""The reply formats for a model that takes messages and gives text, and those messages as its API takes them."""

import base64
import io
import json
from collections import deque
from dataclasses import replace
from functools import lru_cache
from typing import Any

from fastragen.config.schema import RolloutConfig
from fastragen.data.images.pictures import Illustrated, Picture
from fastragen.data.messages import Message, Messages, Observation, as_messages, opening_messages
from fastragen.episode import ToolCall, Turn
from fastragen.rollout.formats import tags
from fastragen.rollout.formats.protocol import Brief, Reply
from fastragen.rollout.formats.reasoning import THINK_TAGS, split_message
from fastragen.rollout.formats.tags import ANSWER, END_THINK, THINK
from fastragen.rollout.formats.template import said
from fastragen.rollout.formats.tool_syntax import SYNTAXES
from fastragen.rollout.outside.client import Said

_CALL = replace(
    SYNTAXES["hermes"],
    parts=r"(?P<name>\S+) (?P<body>.*)",
    example="a tool's name, with a JSON object of its arguments",
)
_MESSAGE_KEYS = ("role", "name", "tool_call_id", "reasoning_content", "reasoning")


class TextFormat:
    """The chat format, in which the server has already parsed the tool calls, and perhaps the reasoning."""

    name = "chat"
    supplied_start = ""
    keeps_reasoning_apart = False

    def opening(self, brief: Brief, observation: Observation) -> Messages:
        return opening_messages(brief.instruction, observation)

    def following(self, observation: Observation) -> Messages:
        return as_messages(observation)

    def parse(self, reply: Said, brief: Brief) -> tuple[Reply, Message]:
        """Return what a reply says, and the message that stands for it in later prompts."""
        text = "".join(THINK + own + END_THINK for own in reply.reasoning.values()) + reply.content
        thought, content = split_message(reply.content, THINK_TAGS, prompt_opens_it=True)
        has_thought = content != text
        thought, content = "".join([*reply.reasoning.values(), thought]), content.strip()
        calls = [_read_call(call["function"]) for call in reply.calls]
        message = said("assistant", reply.content) | reply.reasoning
        if calls:  # a server refuses a history with a call that it cannot read
            message["tool_calls"] = [
                sent | {"function": {"name": call.name or "unknown", "arguments": call.arguments}}
                for sent, call in zip(reply.calls, calls, strict=True)
            ]
        actions = [] if calls else [content]
        return Reply(text, 0, actions, 0, thought.strip() if has_thought else None, content, calls), message

    def text_of(self, turns: list[Turn]) -> str:
        """Return these turns' replies, with what the model was shown between them."""
        texts = [text for turn in turns for text in (turn.observation, self.supplied_start + turn.reply)]
        return "\n".join(texts[1:])


class TextTags(TextFormat):
    """The tags format. A chat API cannot write a reply's first tag for the model, so the model may leave it out."""

    name = "tags"

    def __init__(self, config: RolloutConfig) -> None:
        self.think = config.think
        self.supplied_start = THINK if config.think else ANSWER
        self.closes_answers = not config.think or config.think_budget is not None

    def opening(self, brief: Brief, observation: Observation) -> Messages:
        instruction, text = tags.opening_texts(brief, observation, self.think)
        return [said("system", instruction), said("user", text)]

    def following(self, observation: Observation) -> Messages:
        return [said("user", tags.only_text(observation))]

    def parse(self, reply: Said, brief: Brief) -> tuple[Reply, Message]:
        text, opening = (self._behind_think(reply), "") if self.think else (_behind_answer(reply), END_THINK + ANSWER)
        if reply.is_cut_off and not (text or self.think):  # it has used up its tokens on reasoning
            return Reply("", 0, []), said("assistant", "")
        text = tags.up_to_its_end(opening + text).removeprefix(opening)
        closing = tags.to_close_answer(text) if self.closes_answers else ""
        actions = tags.parse_actions(opening + text + closing, brief.max_actions)
        return Reply(text, 0, actions), said("assistant", self.supplied_start + text)

    def _behind_think(self, reply: Said) -> str:
        """Return the reply as if the prompt had opened it. Its server may have taken out the reasoning."""
        content, reasoning = reply.content, "".join(reply.reasoning.values())
        if content.lstrip().startswith(THINK):
            return reasoning + content.lstrip().removeprefix(THINK)
        if END_THINK in content or not content:
            return reasoning + content
        return reasoning + END_THINK + content if reasoning else content.replace(ANSWER, END_THINK + ANSWER, 1)


def as_sent(messages: Messages) -> Messages:
    """Return messages in the API's form. Every tool call gets an id, which its result repeats."""
    sent = []
    unanswered: deque[str] = deque()
    for number, message in enumerate(messages):
        own: Message = {key: message[key] for key in _MESSAGE_KEYS if key in message}
        own["content"] = _parts(message["content"])
        if calls := message.get("tool_calls"):
            own["tool_calls"] = [_sent_call(call, f"c{number:04d}{place:04d}") for place, call in enumerate(calls)]
            unanswered = deque(call["id"] for call in own["tool_calls"])
        elif message["role"] == "tool" and unanswered:
            own["tool_call_id"] = unanswered.popleft()
        sent.append(own)
    return sent


def _behind_answer(reply: Said) -> str:
    _, rest = split_message(reply.content, THINK_TAGS, prompt_opens_it=True)
    return rest.split(ANSWER, 1)[-1]


def _read_call(function: dict[str, Any]) -> ToolCall:
    return _CALL.read(f"{function.get('name', '')} {_as_json(function.get('arguments', ''))}", ())


def _sent_call(call: dict[str, Any], spare_id: str) -> dict[str, Any]:
    function = call["function"] | {"arguments": _as_json(call["function"]["arguments"])}
    return call | {"id": call.get("id") or spare_id, "type": "function", "function": function}


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _parts(text: str) -> str | list[dict[str, Any]]:
    if not isinstance(text, Illustrated):
        return text
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": _data_url(part)}}
        for part in text.parts
    ]


@lru_cache(maxsize=128)  # each turn sends the earlier turns' images again
def _data_url(picture: Picture) -> str:
    """Return the pixels that a local model would be shown, whatever their file's format and orientation."""
    picture.pixels().save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
