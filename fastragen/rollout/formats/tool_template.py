"""How a chat template writes tool calls and their results, found by having it write some."""

import json
import uuid
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from fastragen.data.messages import Message, Messages
from fastragen.episode import ToolCall
from fastragen.errors import UserError
from fastragen.rollout.formats.template import QUESTION, ChatTemplate, TemplateFailure, said
from fastragen.rollout.formats.tool_syntax import SYNTAXES, Syntax

# These go through JSON, so they are plain letters. No tool's result can hold them.
_NAME, _VALUE, _RESULT = (f"x{uuid.uuid4().hex}" for _ in range(3))
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Any", "parameters": _PARAMETERS}}]
_CALL = ToolCall(_NAME, {"text": _VALUE})


class ToolTemplate:
    """A chat template's way with tools: its syntax for calls, and the text between calls and the next reply."""

    def __init__(self, template: ChatTemplate, syntax: str) -> None:
        """Recognize the syntax, unless it is named. A template that cannot show tools or results is refused."""
        self.template = template
        if _NAME not in template.render([said("user", "?")], _TOOLS):
            raise UserError(
                "The model's chat template leaves out tools, so the model would not know of them. Take a model that "
                "was trained to call tools, or give this one such a template with model.chat_template."
            )
        self._arguments_are_text = False  # for the trial on the next line
        self._arguments_are_text = not self._can_write([_CALL])
        self._writes_calls = self._can_write([_CALL])
        self.takes_several_calls = self._can_write([_CALL, _CALL])
        self.syntax = self._recognized() if syntax == "auto" else SYNTAXES[syntax]
        after_call = self.after_calls([said("tool", _RESULT) | {"name": _NAME}])
        if _RESULT not in after_call:
            raise UserError("The model's chat template leaves out tools' results, so it cannot be used with tools.")
        self.end_of_calls = template.control_at_start(after_call)

    def after_calls(self, messages: Messages) -> str:
        """Return the end of a turn that called tools, their results, any other messages, and the next opening."""
        results = list(takewhile(lambda message: message["role"] == "tool", messages))
        others = messages[len(results) :]
        calls = [ToolCall(result.get("name", "unknown"), _CALL.arguments) for result in results]
        results = [result | {"tool_call_id": _call_id(number)} for number, result in enumerate(results)]
        turn = self.message(calls if self.takes_several_calls else calls[:1])
        turn = turn if self._writes_calls else said("assistant", _VALUE)
        rest = self.template.render([said("user", "?"), turn, *results, *others], _TOOLS).rpartition(_VALUE)[2]
        return rest[self._end_of_syntax(rest, self.syntax) :]

    def message(self, calls: Sequence[ToolCall]) -> Message:
        """Return an assistant's message with these calls, as this template takes them."""
        listed = []
        for number, call in enumerate(calls):
            arguments: Any = call.arguments
            if self._arguments_are_text:
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            listed.append({"id": _call_id(number), "type": "function", "function": function})
        return said("assistant", "") | {"tool_calls": listed}

    def _written(self, calls: list[ToolCall]) -> str:
        messages = [said("user", QUESTION), self.message(calls)]
        return self.template.render(messages, _TOOLS, opens_reply=False).partition(QUESTION)[2]

    def _can_write(self, calls: list[ToolCall]) -> bool:
        try:
            return self._written(calls).count(_VALUE) == len(calls)
        except TemplateFailure:
            return False

    def _recognized(self) -> Syntax:
        """Return the syntax that reads back what the template writes, and leaves none of the call over."""
        written = self._written([_CALL]) if self._writes_calls else ""
        header = self.template.generation_prompt
        before, value, rest = written.partition(_VALUE)
        for name, syntax in SYNTAXES.items():
            reply = before + value + rest[: self._end_of_syntax(rest, syntax)]
            regions = syntax.regions(reply)
            if [syntax.read(region[0], _TOOLS) for region in regions] != [_CALL]:
                continue
            if name != "llama" or reply[: regions[0].start()].strip() == header.strip():
                return syntax
        example = written.removeprefix(header).replace(_NAME, "NAME").replace(_VALUE, "VALUE")
        found = f"writes a tool call as {example!r:.300}, which is none" if written else "writes no tool call in any"
        raise UserError(
            f"The model's chat template {found} of the known syntaxes. If the model calls tools in one of them, set "
            f"rollout.tool_syntax to it: {', '.join(SYNTAXES)}."
        )

    def _end_of_syntax(self, text: str, syntax: Syntax) -> int:
        """Given text from inside a call's last argument on, return where the call ends and the template goes on."""
        controls = self.template.controls_in(text, ignoring=syntax.markers)
        return controls[0][0] if controls else len(text)


def _call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's templates want nine letters and digits
