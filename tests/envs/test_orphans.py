"""The processes that a task starts die with the run, even if that is killed."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.helpers import ROOT

# One child leaves the group, one drops its variables, and a fork of the run, as a task's pool has, outlives it.
AGENT = """
import os, time
from fastragen.envs.agent.running import Endpoint, RunningCommand
RunningCommand("setsid sleep 300 & env -i sleep 300 & sleep 300", "{}", Endpoint("http://127.0.0.1", "KEY", "model"))
time.sleep(0.5)
if not os.fork():
    input()
    os._exit(0)
print("started", flush=True)
time.sleep(300)
"""
SANDBOX = """
import subprocess, time
from fastragen.envs.code.sandbox import Sandbox
code = "import time; print('started', flush=True); time.sleep(300)"
with Sandbox("KIND", 100, 512).start("program", [code], stdin=subprocess.DEVNULL, stdout=None):
    time.sleep(300)
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "count"),
    [(AGENT, 4), (SANDBOX.replace("KIND", "subprocess"), 1), (SANDBOX.replace("KIND", "bubblewrap"), 2)],
    ids=["an agent", "a subprocess", "bubblewrap"],
)
def test_after_kill_9_none_is_left(program, count, tmp_path):
    command = [sys.executable, "-c", program.replace("KEY", str(tmp_path))]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        try:
            assert run.stdout.readline() == b"started\n"
            started = [own for own in psutil.Process(run.pid).children(recursive=True) if own.cmdline() != command]
        finally:
            run.kill()
        deadline = time.monotonic() + 20
        while (left := list(filter(is_alive, started))) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            process.kill()
    assert len(started) >= count
    assert not left
