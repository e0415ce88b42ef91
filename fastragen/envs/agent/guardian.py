"""Kill the processes of agents and MCP servers that would otherwise be left behind, even after `kill -9` of their run.

This file is also run as a script, so it imports nothing of fastragen's.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress

KEY_VARIABLE = "OPENAI_API_KEY"  # a command's processes inherit their episode's key in it
SERVER_VARIABLE = "FASTRAGEN_SERVER"  # and an MCP server's inherit a key in this
OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")  # not passed on


class Guardian:
    """A process that kills what it has been told of when the pipe to it closes, as it does however this one ends.

    It is told of process groups, by their ids, and of episodes and servers, by their keys.
    It runs while it knows of any.
    """

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._leave_to_the_parent)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._watched: set[int | str] = set()

    def watch(self, group_or_key: int | str) -> None:
        with self._lock:
            if self._process is None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", __file__],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # so that it outlives a kill of the run's whole group
                )
            self._watched.add(group_or_key)
            self._send("watch", group_or_key)

    def forget(self, group_or_key: int | str) -> None:
        with self._lock:
            if self._process is None or group_or_key not in self._watched:
                return
            self._watched.remove(group_or_key)
            self._send("forget", group_or_key)
            if not self._watched:
                self._process.kill()
                self._process.communicate()
                self._process = None

    def _send(self, action: str, group_or_key: int | str) -> None:
        assert self._process is not None and self._process.stdin is not None
        kind = "group" if isinstance(group_or_key, int) else "key"
        with suppress(BrokenPipeError):  # a scheduler that stops the run signals every process
            self._process.stdin.write(f"{action} {kind} {group_or_key}\n".encode())

    def _leave_to_the_parent(self) -> None:
        """Close a forked process's copy of the pipe, which would keep it open after the run's death."""
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
        self._start_afresh()


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # it has ended by itself
        os.killpg(group, signal.SIGKILL)


def kill_holders(keys: Collection[str]) -> None:
    """Kill every process that has inherited one of these keys."""
    import psutil

    while holders := [
        process
        for process in psutil.process_iter(["environ"])
        if any((process.info["environ"] or {}).get(name) in keys for name in (KEY_VARIABLE, SERVER_VARIABLE))
    ]:
        for process in holders:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.01)


def _guard() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the run may yet be killed while it stops
    watched: dict[str, set[str]] = {"group": set(), "key": set()}
    for action, kind, name in map(str.split, sys.stdin):
        (watched[kind].add if action == "watch" else watched[kind].discard)(name)
    for group in watched["group"]:
        kill_group(int(group))
    kill_holders(watched["key"])


if __name__ == "__main__":
    _guard()
