"""What OpenAI's two APIs have in common: tools, demands on a reply's form, log-probs and errors."""

from typing import Any, Literal

from fastragen.rollout.endpoint.protocol import ANY_OBJECT, Answer, Demands, Json, Refusal, tool_of
from fastragen.rollout.endpoint.reading import Body


class OpenAiBody(Body):
    """Chat Completions nests the fields of a tool, a choice or a format under its type. Responses does not."""

    stream_options: Json | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None

    def schemas(self) -> list[Json]:
        """Return the tools as chat templates take them. With `tool_choice` at "none", the model is not shown any."""
        schemas = []
        for tool in self.tools or ():
            if tool.get("type") != "function":
                raise Refusal(f"Each tool must be a function with a name, not {tool!r:.100}.", param="tools")
            flat = {key: tool[key] for key in ("name", "description", "parameters") if key in tool}
            schemas.append(tool_of(tool.get("function", flat)))
        return [] if self.tool_choice == "none" else schemas

    def demands(self, reply_format: Any, param: str) -> Demands:
        """`reply_format` is the value of the option `param`."""
        choice: Any = self.tool_choice
        only = None
        if isinstance(choice, dict):
            listed = _fields(choice).get("tools") if choice.get("type") == "allowed_tools" else [choice]
            if not isinstance(listed, list) or not all("name" in _fields(tool) for tool in listed):
                raise Refusal("tool_choice must name functions.", param="tool_choice")
            only = [_fields(tool)["name"] for tool in listed]
            choice = _fields(choice).get("mode", "required")
        return Demands(
            _schema_of(reply_format, param),
            [own["name"] for own in map(_fields, self.tools or ()) if own.get("strict")],
            only,
            must_call=choice == "required",
            calls_once=self.parallel_tool_calls is False or (only is not None and listed == [self.tool_choice]),
            is_schema_strict=bool(_fields(reply_format).get("strict")),
        )


def _fields(typed: Any) -> Json:
    fields = typed.get(str(typed.get("type")), typed) if isinstance(typed, dict) else None
    return fields if isinstance(fields, dict) else {}


def _schema_of(reply_format: Any, param: str) -> Json | None:
    kind = reply_format.get("type") if isinstance(reply_format, dict) else None
    if reply_format is None or kind == "text":
        return None
    if kind == "json_object":
        return ANY_OBJECT
    if kind != "json_schema" or not isinstance(schema := _fields(reply_format).get("schema"), dict):
        raise Refusal(f"{param} must be of the type text or json_object, or json_schema with a schema.", param=param)
    description = _fields(reply_format).get("description")
    return {"description": description} | schema if description else schema


def logprobs_of(answer: Answer) -> list[Json]:
    """A token that is only a part of a character is shown as U+FFFD, and has no bytes."""
    return [
        {"token": text, "logprob": value, "bytes": [] if "\ufffd" in text else list(text.encode()), "top_logprobs": []}
        for text, value in answer.logprobs
    ]


def error_of(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}
