"""An MCP server made with the official SDK: `python mcp_server.py [PORT]`. Without a port, it is on stdio."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("sums", log_level="ERROR")
arrived = []


@server.tool()
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def letters(count: int) -> list[str]:
    """List some texts, each 1,500 times as long as the last."""
    if count < 0:
        raise ToolError("too few")
    return ["x" * 1500**power for power in range(count)]


@server.tool()
async def meet(count: int) -> str:
    """Wait until so many calls are under way."""
    arrived.append(None)
    while len(arrived) < count:
        await asyncio.sleep(0.01)
    return "met"


@server.tool()
def die_once(marker: str) -> str:
    """Crash, unless this file says that it has."""
    if not Path(marker).exists():
        Path(marker).touch()
        os._exit(1)
    return "alive"


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
