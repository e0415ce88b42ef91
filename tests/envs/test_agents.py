"""Agents as tasks: how they are started, scored and stopped."""

import asyncio
import io
import json
import sys
import threading
import time

import psutil
import pytest

from fastragen.cli.program import main
from fastragen.config.schema import Config, EnvConfig
from fastragen.envs.task.registry import load_task
from fastragen.errors import UserError
from fastragen.rollout.summary import summarize
from tests.support.agents import QUESTION, Responder, client_of, play_agent
from tests.support.chat import END, TEMPLATE, is_five
from tests.support.helpers import write_rows

CURL = (
    'curl -sf "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" '
    f"-d '{json.dumps({'messages': QUESTION})}'"
)


def five():
    return Responder(lambda _: f"5{END}")


def giving(result):
    def agent(row, endpoint):
        client_of(endpoint).chat.completions.create(model=endpoint.model, messages=QUESTION)
        return result

    return agent


def test_a_command_gets_its_row_and_its_last_line_is_the_reward(tmp_path):
    data = write_rows(tmp_path, [{"question": f"Q{n} $(false) é", "worth": n} for n in range(10)])
    worth = f"grep -o '[0-9]*}}' {tmp_path}/row | tr -d '}}'"
    command = f"cat > {tmp_path}/row; {CURL} | grep -q '\"5\"' && echo noise && {worth}; echo"
    (episode,) = play_agent(command, five(), {"data": data})
    row = json.loads((tmp_path / "row").read_text())
    assert (episode.total_reward, row["question"], len(episode.turns)) == (
        row["worth"],
        f"Q{row['worth']} $(false) é",
        1,
    )


@pytest.mark.parametrize(
    ("run", "env", "total", "named", "success"),
    [
        (giving(True), {}, 1, {}, True),
        (giving({"right": 0, "style": 2.5}), {}, 2.5, {"right": 0, "style": 2.5}, False),
        (["sh", "-c", f"{CURL}; echo; echo '{{\"right\": 1}}'"], {}, 1, {"right": 1}, True),
        (giving(None), {"reward": {"r": lambda answer, row: answer == "5"}}, 1, {"r": 1}, True),
        (giving("mine"), {"reward": {"r": lambda answer, row: answer == "mine"}}, 1, {"r": 1}, True),
        (giving(700), {"reward": {"r": lambda answer, row: answer != "700"}}, 0, {"r": 0}, False),
        (giving("mine"), {"reward": {"r": lambda prompts, completions: [prompts[0] == QUESTION]}}, 1, {"r": 1}, True),
        (giving(1.0), {"reward": {"r": lambda completions: [-0.01]}}, 0.99, {"r": -0.01}, True),
        (giving(0), {"reward": {"r": lambda solution_str: 1}}, 1, {"r": 1}, False),
        (giving(0), {"reward": {"r": {"function": lambda solution_str: 1, "success": True}}}, 1, {"r": 1}, True),
        (giving({"right": 1}), {"reward": {"r": lambda solution_str: None}}, 1, {"right": 1}, True),
        (giving({"right": 1, "style": None}), {}, 1, {"right": 1}, True),
        (
            giving({"right": None, "style": 1}),
            {"reward": {"r": lambda solution_str: 1}},
            2,
            {"style": 1, "r": 1},
            False,
        ),
        (f"{CURL}; echo; echo True", {"reward": {"r": lambda solution_str: -0.25}}, 0.75, {"r": -0.25}, True),
        (giving({"messages": [], "steps": 3}), {"reward": {"r": lambda solution_str: 1}}, 1, {"r": 1}, True),
        (f"{CURL}; echo; echo 1", {"reward": {"r": lambda solution_str: -0.25}}, 0.75, {"r": -0.25}, True),
        (f"{CURL}; echo; echo 42", {"reward": {"r": lambda answer, row: row["split"] == "train"}}, 1, {"r": 1}, True),
    ],
)
def test_where_the_reward_comes_from(run, env, total, named, success):
    (episode,) = play_agent(run, five(), env)
    assert (episode.error, episode.total_reward, episode.rewards, episode.success) == (None, total, named, success)


FIGURES = {"metrics": {"steps": 3, "cached": True, "route": "short", "absent": None}}


@pytest.mark.parametrize(
    ("run", "reward", "named"),
    [
        (giving(FIGURES | {"right": 1}), None, {"right": 1}),
        (f"{CURL}; echo; echo '{json.dumps(FIGURES | {'right': 1})}'", None, {"right": 1}),
        (giving(FIGURES), {"r": lambda solution_str: 1}, {"r": 1}),
        (giving(FIGURES), {"r": is_five}, {"r": 1}),
        (f"{CURL}; echo; echo '{json.dumps(FIGURES)}'", {"r": is_five}, {"r": 1}),
        (giving(FIGURES | {"a": 2}), {"r": lambda answer, row: json.loads(answer) == FIGURES | {"a": 2}}, {"r": 1}),
    ],
)
def test_an_agents_metrics_are_logged_and_are_no_reward(run, reward, named):
    (episode,) = play_agent(run, five(), {"reward": reward})
    assert (episode.error, episode.total_reward, episode.rewards, episode.success) == (None, 1, named, True)
    assert (episode.metrics, episode.notes) == ({"steps": 3, "cached": 1}, {"route": "short"})
    assert summarize([episode], "train")["train/metrics/steps"] == 3


def test_metrics_do_not_stand_in_for_a_reward_and_a_reward_may_have_that_name():
    (without,), (named,) = (play_agent(giving(result), five()) for result in (FIGURES, {"metrics": 2}))
    assert without.forfeit == "agent_failed" and "must return its reward" in without.notes["agent_error"]
    assert (named.total_reward, named.rewards, named.metrics) == (2, {"metrics": 2}, {})
    assert play_agent(giving({"metrics": None, "right": 1}), five())[0].success


async def cancelled(row, endpoint):
    raise asyncio.CancelledError


async def leaving(row, endpoint):
    sys.exit(3)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda row, endpoint: 1 / 0, "ZeroDivisionError"),
        (lambda row, endpoint: sys.exit(3), "SystemExit: 3"),
        (leaving, "SystemExit: 3"),
        (cancelled, "CancelledError"),
        (lambda row, endpoint: 1, "without a reply from the endpoint"),
        ("echo oh no >&2; exit 4", "exited with status 4: oh no"),
    ],
)
def test_an_agent_that_fails_before_any_reply_is_left_out(run, cause):
    (episode,) = play_agent(run, five(), outage_wait=0)
    assert not episode.usable and cause in episode.error.splitlines()[-1]


def raising(error):
    def agent(row, endpoint):
        giving(1)(row, endpoint)
        raise error

    return agent


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (raising(json.JSONDecodeError("bad", "{", 0)), "JSONDecodeError"),
        (raising(FileNotFoundError("made-up.txt")), "FileNotFoundError"),
        (raising(SystemExit(0)), "SystemExit"),
        (giving(None), "It gave None"),
        (giving(float("nan")), "It gave nan"),
        (giving({"a": "1"}), "a dict of them"),
        (f"{CURL}; echo oh no >&2; exit 4", "exited with status 4: oh no"),
        (f"{CURL}; echo; echo done", "last line must be its reward"),
    ],
)
def test_an_agent_that_fails_after_a_reply_forfeits(run, cause):
    (episode,) = play_agent(run, five())
    assert (episode.usable, episode.forfeit, episode.success, episode.total_reward) == (True, "agent_failed", False, 0)
    assert cause in episode.notes["agent_error"].splitlines()[-1]


@pytest.mark.parametrize(
    "run",
    [
        raising(ConnectionResetError()),
        f"{CURL}; exit 75",
        f"{CURL}; echo 'ConnectionRefusedError: [Errno 111]' >&2; exit 1",
    ],
)
def test_an_agent_whose_server_fails_is_not_trained_on(run):
    (episode,) = play_agent(run, five(), outage_wait=0)
    assert (episode.usable, episode.forfeit, episode.success) == (False, None, False)


@pytest.mark.parametrize("result", [float("nan"), {"reward": 1.0, "answer": "5"}])
def test_a_reward_that_cannot_be_read_is_a_failure_beside_reward_functions_too(result):
    (episode,) = play_agent(giving(result), five(), {"reward": lambda solution_str: 1})
    assert (episode.forfeit, episode.total_reward) == ("agent_failed", 0)


def test_a_hung_function_costs_its_episode_alone_and_a_coroutine_is_cancelled():
    was_cancelled = threading.Event()

    async def agent(row, endpoint):
        if row["seed"]:
            return await asyncio.to_thread(giving(1), row, endpoint)
        try:
            await asyncio.sleep(60)
        finally:
            was_cancelled.set()

    hung, sound = play_agent(agent, five(), groups=(0, 1), env_timeout=3)
    assert ("rollout.env_timeout (3 s)" in hung.error, sound.total_reward, was_cancelled.wait(10)) == (True, 1, True)


def test_waiting_for_the_model_is_not_hanging():
    class Slow(Responder):
        def step(self):
            time.sleep(1)
            return super().step()

    assert play_agent(f"{CURL}; echo; echo 1", Slow(lambda _: f"123{END}"), env_timeout=2)[0].total_reward == 1


@pytest.mark.parametrize(("ending", "reward"), [("echo; echo 1", 1), ("exit 1", 0), ("yes", 0)])
def test_nothing_that_a_command_started_is_left_running(tmp_path, ending, reward):
    file = tmp_path / "children"
    children = f"sleep 300 & echo $! >> {file}; setsid sleep 300 & echo $! $$ >> {file}"
    (episode,) = play_agent(f"{children}; {CURL}; {ending}", five(), env_timeout=3)
    assert episode.total_reward == reward
    pids = list(map(int, file.read_text().split()))
    left = [own for own in psutil.process_iter(["status"]) if own.pid in pids and own.info["status"] != "zombie"]
    assert (len(pids), left) == (3, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either env.run, a function, or env.command"),
        ({"run": giving(1), "command": "true"}, "Give one of them"),
        ({"run": lambda row: 1}, r"\(row, endpoint\)"),
        ({"command": "true", "tools": "tests.support.chat:add"}, "its own tools"),
        ({"command": ["no-such-program-here"]}, "there is no program"),
        ({"command": []}, "a command line"),
    ],
)
def test_an_agent_that_cannot_run_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        load_task(EnvConfig(name="agent", **options))


def test_a_verifiers_environment_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "verifiers", None)
    with pytest.raises(UserError, match=r"`verifiers` extra: run `pip install 'verifiers>=0\.4"):
        load_task(EnvConfig(name="verifiers", id="any"))


def test_an_agent_has_more_turns_by_default():
    values = {"model": {"name": "m"}, "env": {"name": "agent"}}
    assert [Config(**values, rollout=own).rollout.max_turns for own in ({}, {"max_turns": 2})] == [32, 2]


def test_play_answers_an_agent_by_hand(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("add(4)\n5\n"))
    settings = (
        f"model.name={tiny_model}",
        f"model.chat_template={TEMPLATE}",
        "env={name: agent, run: 'tests.support.agents:plain'}",
    )
    assert main(["play", "sokoban", *settings]) == 0
    shown = capsys.readouterr().out
    assert f"tool\n5{END}" in shown and shown.endswith("── return 1, success\n")


def test_a_trailing_delimiter_does_not_change_the_split(tmp_path):
    splits = []
    for name, end in (("a.csv", "\n"), ("b.csv", ",\n")):
        (tmp_path / name).write_text(end.join(["city,budget", *(f"Bern,{n}" for n in range(40)), ""]))
        task = load_task(EnvConfig(name="agent", command="true", data=str(tmp_path / name)))
        splits.append([problem.row["budget"] for problem in task.make().val])
    assert splits[0] == splits[1]
