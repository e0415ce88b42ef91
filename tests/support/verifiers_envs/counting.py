"""A verifiers environment whose tool runs in a server: one for each episode, or one for all."""

import os
import subprocess
import sys
from pathlib import Path

import verifiers.v1 as vf


class Count(vf.State):
    total: int = 0


class CounterConfig(vf.ToolsetConfig):
    pids: str = os.devnull


class Counter(vf.Toolset[CounterConfig, Count]):
    TOOL_PREFIX = "counter"

    async def setup(self):
        stray = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
        with Path(self.config.pids).open("a") as file:
            print(os.getpid(), stray.pid, file=file)

    @vf.tool
    def add(self, amount: int) -> str:
        """Add to the total."""
        if amount == 13:
            os._exit(1)
        self.state.total += amount
        return f"total {self.state.total}"


class CountTaskConfig(vf.TaskConfig):
    counter: CounterConfig | None = None


class CountTask(vf.Task[vf.TaskData, Count, CountTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(config.counter)] if config.counter else []

    @vf.reward
    async def total(self, trace: vf.Trace) -> float:
        return trace.state.total


class CountsConfig(vf.TasksetConfig):
    task: CountTaskConfig = CountTaskConfig()
    counter: CounterConfig | None = None


class Counts(vf.Taskset[CountTask, CountsConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(config.counter)] if config.counter else []

    def load(self):
        return [CountTask(vf.TaskData(prompt=f"Count to {n}."), self.config.task) for n in range(10)]


__all__ = ["Counts"]

if __name__ == "__main__":
    Counter.run()
