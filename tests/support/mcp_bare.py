"""An MCP server of the protocol's version 2025-06-18, which needs no SDK and so starts at once.

As a script it is on stdio. It lists one tool on each page. Like early servers, it crashes on the newer handshake.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def _text(value):
    return {"result": {"content": [{"type": "text", "text": str(value)}]}}


def _is_first(marker):
    is_first = not marker or not Path(marker).exists()
    if marker:
        Path(marker).touch()
    return is_first


def die(marker=""):
    if _is_first(marker):
        print("out of cheese", file=sys.stderr, flush=True)
        os._exit(1)
    return _text("alive")


def hang(marker=""):
    time.sleep(300 * _is_first(marker))
    return _text("awake")


def chatter():
    print("not JSON", flush=True)
    print("noise\n" * 100_000, file=sys.stderr, flush=True)
    return _text("said")


def spawn():
    """One child leaves the group, and one drops its variables."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    sleep = ["/bin/sleep", "300"]
    children = subprocess.Popen(sleep, start_new_session=True, **quiet), subprocess.Popen(sleep, env={}, **quiet)
    return _text([os.getpid(), *(child.pid for child in children)])


TOOLS = {
    "say": lambda **answer: answer,
    "pid": lambda: _text(os.getpid()),
    "variable": lambda name: _text(os.environ.get(name)),
    "words": lambda: _text(sys.argv[1:]),
    "ignore": lambda: None,
    "die": die,
    "hang": hang,
    "chatter": chatter,
    "spawn": spawn,
}


def answer_to(message):
    method, parameters = message["method"], message.get("params", {})
    if "id" not in message:
        return None
    answer = {"error": {"code": -32601, "message": "Method not found"}}
    if method == "initialize":
        about = {"name": "bare", "version": "1"}
        answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    elif method == "tools/list":
        page = int(parameters.get("cursor", 0))
        following = {"nextCursor": str(page + 1)} if page + 1 < len(TOOLS) else {}
        answer = {"result": {"tools": [{"name": list(TOOLS)[page], "inputSchema": {"type": "object"}}]} | following}
    elif method == "tools/call":
        answer = TOOLS[parameters["name"]](**parameters.get("arguments", {}))
    return answer and {"jsonrpc": "2.0", "id": message["id"]} | answer


if __name__ == "__main__":
    for line in sys.stdin:
        assert "server/discover" not in line
        if reply := answer_to(json.loads(line)):
            print(json.dumps(reply), flush=True)
