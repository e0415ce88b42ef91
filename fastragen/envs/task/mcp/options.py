"""An entry of `env.tools` that names an MCP server."""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from fastragen.config.schema import Name, Positive, Section, one_of


def _as_text(value: Any) -> Any:
    """Undo YAML's reading of a word such as 8000 or true."""
    return str(value).lower() if isinstance(value, bool | int | float) else value


_Text = Annotated[str, BeforeValidator(_as_text)]
_Words = Annotated[list[_Text], Field(min_length=1)]


class McpOptions(Section):
    mcp: Annotated[Name | _Words, one_of("a URL, a shell line, or a list of a program and its arguments")]
    only: _Words | None = None  # the tools that the model is offered
    env: dict[Name, _Text] = {}  # noqa: RUF012, as pydantic copies it
    headers: dict[Name, _Text] = {}  # noqa: RUF012
    start_timeout: Positive = 120.0

    @property
    def url(self) -> str | None:
        return self.mcp if isinstance(self.mcp, str) and re.match(r"[a-zA-Z]+://", self.mcp) else None

    @model_validator(mode="after")
    def _suits_its_transport(self) -> Self:
        if self.url is None:
            if isinstance(self.mcp, str) and re.fullmatch(r"[\w.-]+:\d+(/\S*)?", self.mcp):
                raise ValueError("a URL must begin with http:// or https://")
            if self.headers:
                raise ValueError("headers are for a URL. Give a command its keys in env")
            return self
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("the URL must be like http://localhost:8000/mcp")
        if self.env:
            raise ValueError("env is for a command. Send a URL its keys in headers")
        for name, value in self.headers.items():
            # The HTTP client's own error would quote the value.
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[!-~]([ -~]*[!-~])?", value):
                raise ValueError(f"the header {name!r} must be one line of ASCII, with no space around it")
        return self
