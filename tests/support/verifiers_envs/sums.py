"""A verifiers environment of one turn. The model's reply can make its rubric misbehave."""

import asyncio
import contextlib
import itertools
from typing import ClassVar

import verifiers.v1 as vf
from verifiers.v1.clients.base import build_async_openai
from verifiers.v1.interception.tunnel import PrimeTunnel
from verifiers.v1.runtimes import make_runtime

SCRIPT = "# /// script\n# dependencies = [{!r}]\n# ///\nprint(1)"
# These are only made, which contacts nothing.
OF_THE_CLOUD = {
    "judge": lambda: build_async_openai(vf.JudgeConfig()),
    "sandbox": lambda: make_runtime(vf.PrimeConfig()),
    "tunnel": PrimeTunnel,
}


class SumData(vf.TaskData):
    answer: str


class SumTask(vf.Task[SumData]):
    outages: ClassVar[list[Exception]] = []

    @vf.reward(weight=2.0)
    async def right(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        reply = trace.last_reply
        if self.outages:
            raise self.outages.pop()
        if reply in OF_THE_CLOUD:
            with contextlib.suppress(Exception):
                OF_THE_CLOUD[reply]()
        if reply.startswith("script "):
            return float((await runtime.run_uv_script(SCRIPT.format(reply.split()[1]))).stdout)
        if reply == "slow":
            await asyncio.sleep(60)
        if reply == "raise":
            raise KeyError("the rubric is broken")
        return float("nan") if reply == "nan" else reply == self.data.answer

    @vf.reward(weight=0.1)
    async def varied(self, trace: vf.Trace) -> float:
        return sum(trace.last_reply.encode()) % 7 / 10

    @vf.metric
    async def letters(self, trace: vf.Trace) -> float:
        return len(trace.last_reply)


class SumsConfig(vf.TasksetConfig):
    first: int = 0
    image: str | None = None


class Sums(vf.Taskset[SumTask, SumsConfig]):
    def load(self):
        for n, _ in itertools.product(range(self.config.first, self.config.first + 20), range(2)):
            data = SumData(prompt=f"What is {n} + 1?", system_prompt="Add.", answer=str(n + 1), image=self.config.image)
            yield SumTask(data, self.config.task)


__all__ = ["Sums"]
