"""An OpenEnv server as a task. Each episode is a session on a WebSocket of its own.

OpenEnv's client is not used: it reconnects by itself, and so would take the rest of an episode to a session that was
never reset.
"""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import Any

from fastragen.config.schema import Name
from fastragen.data.messages import joined
from fastragen.envs.task.data import shared
from fastragen.envs.task.http_client import LARGEST_REPLY, Service, Url
from fastragen.envs.task.mcp.content import block_text
from fastragen.envs.task.splits import is_validation
from fastragen.envs.task.tools import Output, Tool
from fastragen.errors import UserError, first_line, missing_extra

try:
    from websockets.asyncio.client import ClientConnection, connect
    from websockets.exceptions import ConnectionClosed, WebSocketException
except ImportError:
    raise missing_extra("An OpenEnv server", "openenv") from None

_SCHEMA_TIMEOUT = 10.0
_WAITS_FOR_A_SESSION = (0.1, 0.3, 1.0)  # a server takes a moment to free one that has just been closed


class _ServerError(RuntimeError):
    def __init__(self, data: dict[str, Any]) -> None:
        self.code = data.get("code")
        details = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in data.get("errors", ())]
        super().__init__(" ".join([f"{data.get('message')} ({self.code})", *details]))


class OpenEnv:
    """An action of one text is the model's answer. Any other is a call: of the server's MCP tools, or else of `act`."""

    max_actions = 1

    def __init__(
        self,
        url: Url,
        instruction: str = "",
        options: dict[str, Any] | None = None,
        observation_field: Name | None = None,
    ) -> None:
        self.url = url.rstrip("/")
        self.instruction = instruction
        self.options = options or {}
        self.observation_field = observation_field
        self._action = shared(f"action of {self.url}", self._fetch_action_schema)
        fields = self._action["properties"]
        self._is_mcp = "tool_name" in fields
        is_one_text = [field.get("type") for field in fields.values()] == ["string"]
        self._text_field = next(iter(fields)) if is_one_text and not self._is_mcp else None
        self.gives_tools = self._text_field is None
        self._socket: ClientConnection | None = None

    async def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        await self.close()
        split = "val" if is_validation(options) else "train"
        result = await self._begin({"seed": seed, "split": split} | self.options)
        return self._shown(result), {"instruction": self.instruction, "tools": await self._tools()}

    async def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._text_field is None:  # a reply that calls no tool is the last
            return "Done.", 0.0, True, False, {}
        output = await self._act({self._text_field: action})
        info = {"invalid": output.failed} | ({} if output.success is None else {"success": output.success})
        return output.text, output.reward or 0.0, output.ends_episode, False, info

    async def close(self) -> None:
        if (socket := self._socket) is not None:
            self._socket = None
            with suppress(ConnectionClosed):
                await socket.send(json.dumps({"type": "close"}))
            await socket.close()

    async def _begin(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Open a session, and reset it. The server passes on only those arguments that its `reset` takes."""
        address = "ws" + self.url.removeprefix("http") + "/ws"
        for pause in (0, *_WAITS_FOR_A_SESSION):
            await asyncio.sleep(pause)
            try:
                # No pings: a server whose step blocks its event loop could not answer them.
                self._socket = await connect(address, max_size=LARGEST_REPLY, ping_interval=None)
                return await self._ask("reset", arguments)
            except WebSocketException as error:
                raise ConnectionError(f"{address} took no WebSocket: {first_line(error)}") from None
            except _ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
                refusal = str(error)
                await self.close()
        raise RuntimeError(
            f"{refusal} Raise the server's max_concurrent_envs, or lower rollout.max_active, which is for each rank."
        )

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        assert self._socket is not None
        try:
            with suppress(ConnectionClosed):  # a server that refuses a session says why, and then closes it
                await self._socket.send(json.dumps({"type": kind, "data": data}))
            answer = json.loads(await self._socket.recv())
        except ConnectionClosed as error:
            raise ConnectionError(f"{self.url} closed the session: {error}") from None
        if answer["type"] == "error":
            raise _ServerError(answer["data"])
        return answer["data"]

    async def _act(self, action: dict[str, Any]) -> Output:
        try:
            result = await self._ask("step", action)
        except _ServerError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            # An action that the server finds invalid is the model's mistake, and not a failure of the task.
            return Output(f"Error: {error}", failed=True)
        observation = result["observation"]
        reward = result.get("reward")
        is_done = bool(result.get("done"))
        success = observation.get("success")
        if not isinstance(success, bool):
            success = (reward or 0) > 0 if is_done else None
        if not self._is_mcp:
            return Output(self._shown(result), False, reward, is_done, success)
        if fault := observation.get("error"):
            return Output(f"Error: {fault['message']}", True, reward, is_done, success)
        value = observation.get("result")
        is_in_mcps_form = isinstance(value, dict) and isinstance(value.get("content"), list) and "data" in value
        text = _mcp_text(value) if is_in_mcps_form else _as_text(value)
        has_failed = is_in_mcps_form and bool(value.get("is_error"))
        return Output(joined(["Error: ", text]) if has_failed else text, has_failed, reward, is_done, success)

    async def _tools(self) -> list[Tool]:
        if self._text_field is not None:
            return []
        if not self._is_mcp:
            description = self._action.get("description", "Take an action.")
            parameters: dict[str, Any] = {
                key: self._action[key] for key in ("type", "properties", "required", "$defs") if key in self._action
            }
            return [_tool("act", description, parameters, self._act)]
        listed = (await self._ask("step", {"type": "list_tools"}))["observation"]["tools"]
        return [
            _tool(tool["name"], tool["description"], tool["input_schema"], partial(self._call_tool, tool["name"]))
            for tool in listed
        ]

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> Output:
        return await self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})

    def _shown(self, result: dict[str, Any]) -> str:
        """Return an observation's one field as it is, or its several as JSON. Metadata counts if it is all there is."""
        observation = result["observation"]
        if self.observation_field is not None:
            if self.observation_field not in observation:
                raise LookupError(f"env.observation_field must be one of {', '.join(observation)}.")
            return _as_text(observation[self.observation_field])
        fields = {name: value for name, value in observation.items() if name != "metadata"}
        fields = fields or observation.get("metadata") or {"": ""}
        return _as_text(next(iter(fields.values())) if len(fields) == 1 else fields)

    def _fetch_action_schema(self) -> dict[str, Any]:
        try:
            action = Service(self.url, _SCHEMA_TIMEOUT, retries=2).get("schema")["action"]
            fields = {name: field for name, field in action["properties"].items() if name != "metadata"}
        except (ConnectionError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"env.url: no OpenEnv server answers at {self.url} ({first_line(error)}).") from None
        return action | {"properties": fields}


def _tool(name: str, description: str, parameters: dict[str, Any], function: Any) -> Tool:
    described = {"name": name, "description": description, "parameters": parameters}
    return Tool({"type": "function", "function": described}, function, is_concurrent=False, is_a_step=True)


def _mcp_text(result: dict[str, Any]) -> str:
    """Return the blocks of an MCP tool's result, and its data in place of a block that only repeats it."""
    blocks = list(map(block_text, result["content"]))
    data = result.get("structured_content") if result["data"] is None else result["data"]
    if data is None:
        return joined(blocks, "\n")
    if data == {"result": None}:  # how a None is sent when the tool's hint allows it
        return joined(blocks, "\n") or "null"
    return joined([*(block for block in blocks if not _repeats(block, data)), _as_text(data)], "\n")


def _repeats(text: str, data: Any) -> bool:
    with suppress(ValueError):
        return text == str(data) or json.loads(text) == data
    return False


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
