"""Servers made with the real OpenEnv package, on loopback."""

import socket
import threading
import time
from contextlib import contextmanager

import uvicorn
from fastmcp import FastMCP
from fastmcp.tools import ToolResult
from fastmcp.utilities.types import Image
from mcp.types import EmbeddedResource, TextContent, TextResourceContents
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

from fastragen.data.images.pictures import Illustrated, Picture


class Word(Action):
    word: str


class Move(Action):
    """Move along the line."""

    by: int
    note: str = ""


class Seen(Observation):
    text: str = ""


class Line(Environment):
    """Reach the seed, plus 3."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, start=0):
        self.position, self.goal = start, seed + 3
        return Seen(text=f"Go to {self.goal}.")

    def step(self, action):
        self.position += action.by if isinstance(action, Move) else len(action.word)
        has_arrived = self.position == self.goal
        return Seen(text=f"At {self.position}.", done=has_arrived, reward=1.0 if has_arrived else -0.25)


# What an MCP tool returns, and what the model is to see if the tool has no return hint and if it has one.
RESULTS = [
    ("The ferry leaves at nine.", "The ferry leaves at nine.", "The ferry leaves at nine."),
    (0, "0", "0"),
    (False, "false", "false"),
    ("", "", ""),
    ("null", "null", "null"),
    ([], "", "[]"),  # without a hint, the server sends nothing of it
    (None, "", "null"),
    ({}, "{}", "{}"),
    (["é", "b"], '["é","b"]', '["é", "b"]'),
    ({"data": None, "b": 2}, '{"data": null, "b": 2}', '{"data": null, "b": 2}'),
    ([TextContent(type="text", text=text) for text in "ab"], "a\nb", None),
    (ToolResult(content="One ferry.", structured_content={"at": 9}), 'One ferry.\n{"at": 9}', None),
    (EmbeddedResource(type="resource", resource=TextResourceContents(uri="file:///a", text="Times")), "Times", None),
    (ToolResult(content="No ferry.", is_error=True), "Error: No ferry.", None),
    (Image(data=b"pixels", format="png"), Illustrated((Picture(b"pixels", ""),)), None),
]


class Shouting(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("shouting")

        @tools.tool
        def shout(text: str) -> str:
            """Say it loudly."""
            return text.upper()

        @tools.tool
        def unhinted(number: int):
            return RESULTS[number][0]

        @tools.tool
        def hinted(number: int) -> bool | int | str | list[str] | dict | None:
            return RESULTS[number][0]

        super().__init__(tools)

    def reset(self, seed=None, **_):
        return Observation(metadata={"message": "Shout."})

    def _step_impl(self, action, **_):
        raise NotImplementedError


APPS = {
    "text": (Line, Word, Seen),
    "fields": (Line, Move, Seen),
    "mcp": (Shouting, CallToolAction, CallToolObservation),
}


@contextmanager
def serving(kind, sessions=8, port=0):
    """Yield the server's URL."""
    app = create_fastapi_app(*APPS[kind], max_concurrent_envs=sessions)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
