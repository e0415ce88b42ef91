"""Whether a run's cost grows in proportion to its episodes, steps and calls. The model is tiny, so the rest shows."""

import http.client
import json
import time
from statistics import median
from urllib.parse import urlsplit

import pytest

from fastragen.config.schema import Config
from fastragen.distributed.world import World
from fastragen.rollout.formats.tool_syntax import SYNTAXES
from fastragen.trainer import Trainer
from tests.support.agents import Responder, play_agent
from tests.support.chat import END, TOKENIZER
from tests.support.synthetic import random_model, save_model
from tests.support.training import train


@pytest.fixture
def tiny_run(tmp_path):
    model = save_model(tmp_path / "model", random_model())

    def make(name, prompts, group_size, **settings):
        rollout = {"prompts": prompts, "group_size": group_size, "max_turns": 1, "max_tokens": 4, "think_budget": 2}
        return Config(
            model={"name": model, "device": "cpu"},
            env={"name": "tests.support.synthetic:Lottery"},
            rollout=rollout,
            eval={"every": 0},
            output_dir=str(tmp_path / name),
            **settings,
        )

    return make


def test_ten_times_the_episodes(tiny_run, note):
    def last_step(prompts, steps):
        settings = {"train": {"steps": steps}, "filter": {"strategy": "none"}, "collapse": {"every": 0}}
        return train(tiny_run(str(prompts), prompts, 16, **settings))[-1]

    small, large = last_step(80, steps=2), last_step(800, steps=1)
    assert (small["train/kept_episodes"], large["train/kept_episodes"]) == (1280, 12800)
    ratios = (
        f"{large[f'time/{part}'] / small[f'time/{part}']:.1f}× for the {part}" for part in ("rollout", "update", "step")
    )
    note(f"12,800 episodes against 1,280: {', '.join(ratios)}")


def test_ten_times_the_steps(tiny_run, note):
    """Every step is measured for collapse, judged by the alarm and saved."""
    settings = {"collapse": {"every": 1, "samples": 4}, "checkpoint": {"every": 1}}
    trainer = Trainer(tiny_run("run", 4, 2, train={"steps": 2001}, **settings), World())
    starts, step = [], trainer.step
    trainer.step = lambda number: starts.append(time.perf_counter()) or step(number)
    trainer.run()

    def around(number):
        return median(starts[index + 1] - starts[index] for index in range(number - 50, number + 50))

    note(
        f"2,000 steps take {(starts[2000] - starts[0]) / (starts[200] - starts[0]):.1f}× as long as 200, and step "
        f"1,900 {around(1900) / around(100):.2f}× as long as step 100, which takes {around(100) * 1e3:.0f} ms"
    )


@pytest.mark.parametrize("calls", [20, 100])
@pytest.mark.parametrize("kept", [0, 2, None], ids=["no history", "last exchange", "whole history"])
def test_ten_times_an_agents_calls(kept, calls, note):
    """The replies are scripted and the client is bare HTTP, so this is the endpoint's own time."""
    reply = TOKENIZER.encode(f"Done.{END}")

    class Scripted(Responder):
        def submit(self, key, request):
            self.running[key] = request, reply, []

    def seconds(count):
        def agent(row, endpoint):
            connection, messages = http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc), []
            for number in range(count):
                messages = messages if kept is None else messages[max(len(messages) - kept, 0) :]
                messages.append({"role": "user", "content": f"Step {number}."})
                body = json.dumps({"messages": messages})
                connection.request("POST", "/v1/chat/completions", body, {"Authorization": endpoint.api_key})
                messages.append(json.loads(connection.getresponse().read())["choices"][0]["message"])
            connection.close()
            return 1

        start = time.process_time()
        (episode,) = play_agent(agent, Scripted(None), max_turns=count, context=10**6)
        assert len(episode.turns) == count
        return time.process_time() - start

    few, many = (min(seconds(count) for _ in range(3)) for count in (calls, 10 * calls))
    sent = "its whole history" if kept is None else f"the last {kept} messages"
    note(f"{10 * calls} calls with {sent}: {many:.2f} s of CPU, {many / few:.1f}× as long as {calls}")


def test_ten_times_a_hostile_reply(note):
    """Each reply is the start of a call and then one piece over and over, such as an opening that is never closed."""

    def seconds(syntax, text):
        start = time.process_time()
        for region in syntax.regions(text):
            syntax.read(region[0], ())
        return time.process_time() - start

    slowest = {}
    for name, syntax in SYNTAXES.items():
        call = (
            " to=f<|message|>{}<|end|>" if name == "harmony" else syntax.example.replace("NAME", '"f"', name == "llama")
        )
        starts = [call[:end] for end in range(0, len(call), 7)]
        pieces = [*syntax.markers, call, *starts[1:], "</parameter>", '"', '\\"', "\n", "{"]
        for size in (10_000, 100_000):
            texts = (start + piece * (size // len(piece)) for start in starts for piece in pieces)
            slowest[size] = max(slowest.get(size, 0), *(seconds(syntax, text) for text in texts))
    short, long = slowest.values()
    note(f"the slowest reply of 100,000 characters is read in {long * 1e3:.0f} ms, {long / short:.1f}× that of 10,000")
