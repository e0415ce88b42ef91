"""Environments of the verifiers library. Every test runs under a hook that refuses all but loopback."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import wait
from pathlib import Path

import psutil
import pytest

from fastragen import evaluate
from fastragen.cli.program import main
from fastragen.config.schema import EnvConfig
from fastragen.envs.agent.running import Endpoint
from fastragen.envs.task.data import forget_shared
from fastragen.envs.task.registry import load_task
from fastragen.errors import UserError
from tests.support.agents import Responder
from tests.support.chat import END, TEMPLATE, call, play_chat
from tests.support.helpers import ROOT, read_lines, require, start
from tests.support.training import assert_really_trained, train

pytestmark = pytest.mark.verifiers
SUMS, GUESSING, COUNTING = (
    str(ROOT / f"tests/support/verifiers_envs/{name}.py") for name in ("sums", "guessing", "counting")
)
ON_LOOPBACK = {"type": "eval", "base_url": "http://127.0.0.1:1/v1"}
TEMPLATED = {"chat_template": str(TEMPLATE)}


@pytest.fixture(autouse=True)
def attempts(tmp_path, monkeypatch):
    """Return what this process and its children have reached for. The test fails if any of it is not local."""
    from tests.support import loopback

    log, site = tmp_path / "attempts.jsonl", tmp_path / "site"
    log.touch()
    site.mkdir()
    shutil.copy(loopback.__file__, site / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))  # the library reads an account from there, and keeps its folders there
    monkeypatch.setenv(loopback.VARIABLE, str(log))
    require("verifiers", "test-verifiers")
    yield lambda: read_lines(log)
    forget_shared()
    assert [attempt for attempt in read_lines(log) if not attempt["is_local"]] == []


def load(name=SUMS, **options):
    forget_shared()
    return load_task(EnvConfig(name="verifiers", id=name, **options))


def play(respond, name=SUMS, env=None, **settings):
    engine = Responder(lambda prompt: (respond(prompt) if callable(respond) else respond) + END)
    return play_chat(engine, {"name": "verifiers", "id": name} | (env or {}), **settings)


def adding(prompt):
    return str(int(re.search(r"What is (\d+)", prompt)[1]) + 1)


def counting(amount):
    return lambda prompt: "Done." if "<|im_start|>tool" in prompt else call("counter_add", f'{{"amount": {amount}}}')


def completion(text):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "other", "choices": [choice]}


def streamed(text):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    chunk = completion(text) | {"object": "chat.completion.chunk", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()


def assert_all_end(file, count):
    pids = list(map(int, file.read_text().split()))
    deadline = time.monotonic() + 20
    while left := [
        own for own in psutil.process_iter(["status"]) if own.pid in pids and own.info["status"] != "zombie"
    ]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)
    assert len(pids) == count


def test_the_hook_refuses_and_records_here_and_in_a_child(attempts, tmp_path):
    announce = "import sys; sys.audit('socket.connect', None, ('elsewhere', 443))"  # the event alone: no socket
    with pytest.raises(PermissionError):
        exec(announce)
    assert b"PermissionError" in subprocess.run([sys.executable, "-c", announce], capture_output=True).stderr
    assert len({attempt["pid"] for attempt in attempts() if not attempt["is_local"]}) == 2
    (tmp_path / "attempts.jsonl").write_text("")


def test_an_installed_environment_trains_by_its_name_alone_and_resumes_exactly(
    make_config, tmp_path, monkeypatch, attempts
):
    (tmp_path / "site/my_sums").mkdir()
    shutil.copy(SUMS, tmp_path / "site/my_sums/__init__.py")
    monkeypatch.syspath_prepend(tmp_path / "site")
    settings = {"env": {"name": "verifiers", "id": "someone/my-sums"}, "eval": {"every": 2}}
    config = make_config(**settings, model=TEMPLATED)
    rows = train(config)
    assert_really_trained(config, rows)
    last = rows[-1]
    assert (last["train/episodes"], last["val/episodes"]) == (12, 4)
    assert last["train/reward"] == pytest.approx(2 * last["train/rewards/right"] + 0.1 * last["train/rewards/varied"])
    assert last["train/metrics/letters"] > 0 and last["val/metrics/letters"] > 0
    assert {own["target"] for own in attempts() if own["event"] == "socket.connect"} == {"127.0.0.1"}

    settings |= {"model": TEMPLATED, "output_dir": str(tmp_path / "resumed")}
    train(make_config(**settings, train={"steps": 1}))
    assert train(make_config(**settings), resume=True)[-1]["train/loss"] == last["train/loss"]


def test_each_of_many_episodes_gets_its_own_calls_and_its_rubrics_parts(monkeypatch, serve):
    proxy = serve(lambda *_: (502, b""))
    monkeypatch.setenv("http_proxy", proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    episodes = play(adding, groups=range(34))  # more than one of the library's servers takes
    for episode in episodes:
        (turn,) = episode.turns
        assert episode.messages[0] == {"role": "system", "content": "Add."}
        assert turn.content == adding(episode.messages[1]["content"])
        varied = sum(turn.content.encode()) % 7 / 10
        assert (episode.rewards, episode.metrics) == ({"right": 1, "varied": varied}, {"letters": len(turn.content)})
        assert (episode.total_reward, episode.success) == (pytest.approx(2 + 0.1 * varied), True)
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("env", "total", "success"),
    [
        ({}, 0.04, False),
        ({"success": "letters", "success_reward": 2}, 0.04, True),
        ({"taskset": {"task": {"rewards": {"varied": {"weight": 3}}}}, "success_reward": 0.4}, 1.2, True),
        ({"reward": lambda answer, row: answer == "no" and row["answer"].isdecimal()}, 1.04, False),
    ],
)
def test_the_heaviest_reward_decides_success_unless_another_is_named(env, total, success):
    (episode,) = play("no", env=env)
    assert (episode.error, episode.total_reward, episode.success) == (None, pytest.approx(total), success)


def test_only_the_endpoint_that_is_given_is_called(serve):
    servers = [serve(lambda *_: (200, streamed("7"))) for _ in range(2)]
    task = load()
    endpoints = [Endpoint(f"{server.url}/v1", f"key-{n}", f"model-{n}") for n, server in enumerate(servers)]
    ended = [start(task.make()).start(endpoint).ended for endpoint in endpoints]
    assert [future.result(30).last_reply for future in ended] == ["7", "7"]
    assert [[(path, body["model"], key) for path, body, key in server.requests] for server in servers] == [
        [("/v1/chat/completions", f"model-{n}", f"Bearer key-{n}")] for n in range(2)
    ]


def test_a_game_of_several_turns_is_one_sequence_and_running_out_of_turns_is_a_forfeit():
    def repeating(prompt):
        return (re.findall(r"It is (\d+)", prompt) or ["x"])[-1]

    (won,) = play(repeating, GUESSING, {"max_tasks": 20})
    assert (won.rewards, won.success, [turn.context for turn in won.turns]) == ({"found": 1}, True, [0, 0])
    (cut,) = play("x", GUESSING, {"max_tasks": 20, "limit_reward": -1}, max_turns=3)
    assert (cut.error, cut.forfeit, cut.total_reward, len(cut.turns)) == (None, "no_answer", -1, 3)
    (scored,) = play("x", GUESSING, {"max_tasks": 20, "options": {"player": {"max_turns": 2}}}, max_turns=3)
    assert (scored.error, scored.forfeit, scored.rewards, len(scored.turns)) == (None, None, {"found": 0}, 2)


@pytest.mark.parametrize(
    ("name", "options", "column", "counts"),
    [
        (SUMS, {"val_share": 0.25}, "prompt", (15, 5)),  # it has each task twice
        (SUMS, {"val_taskset": {"first": 15}}, "prompt", (15, 20)),
        (GUESSING, {"max_tasks": 30}, "secret", (27, 3)),
    ],
)
def test_no_validation_task_is_trained_on(name, options, column, counts):
    task = load(name, **options)
    trained, held_out = (
        {start(task.make(), seed, split).row[column] for seed in range(60)} for split in ("train", "val")
    )
    assert (len(trained), len(held_out)) == counts and not trained & held_out


def test_validation_plays_its_own_taskset_and_other_tasks_change_the_digest(serve):
    server = serve(lambda _, body: (200, streamed(adding(body["messages"][-1]["content"]))))
    agent = start(load(val_taskset={"first": 100}).make(), 0, "val")
    trace = agent.start(Endpoint(server.url, "key", "model")).ended.result(30)
    assert int(trace.last_reply) == int(agent.row["answer"]) > 100
    assert load().data_digest == load().data_digest != load(taskset={"first": 1}).data_digest


@pytest.mark.parametrize("scope", ["episode", "all"])
def test_tools_are_served_on_loopback_and_leave_no_process(tmp_path, attempts, scope):
    counter = {"counter": {"pids": str(tmp_path / "pids")}}
    episodes = play(counting(4), COUNTING, {"taskset": counter if scope == "all" else {"task": counter}}, groups=(0, 1))
    assert [(own.error, own.rewards, len(own.turns)) for own in episodes] == [(None, {"total": 4}, 2)] * 2
    assert episodes[0].turns[0].calls[0].result == "total 4"
    server = int((tmp_path / "pids").read_text().split()[0])
    assert (server, "socket.connect", "127.0.0.1") in {(own["pid"], own["event"], own["target"]) for own in attempts()}
    if scope == "all":
        load(SUMS)  # as a later run in this process would
    assert_all_end(tmp_path / "pids", 2 if scope == "all" else 4)


def test_an_episode_that_is_stopped_leaves_no_process(tmp_path, serve):
    def hanging(*_):
        wait([running.ended], 60)

    server = serve(hanging)
    agent = start(load(COUNTING, taskset={"task": {"counter": {"pids": str(tmp_path / "pids")}}}).make())
    running = agent.start(Endpoint(server.url, "key", "model"))
    while not server.requests:
        assert not wait([running.ended], 0.1).done
    running.stop()
    assert_all_end(tmp_path / "pids", 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "pass"])
def test_shared_servers_end_with_the_program(tmp_path, ending):
    env = {"taskset": {"counter": {"pids": str(tmp_path / "pids")}}}
    program = f"import os; from {__name__} import *; print(play(counting(4), COUNTING, {env})[0].rewards, flush=True)"
    ran = subprocess.run([sys.executable, "-c", f"{program}; {ending}"], capture_output=True, text=True, cwd=ROOT)
    assert ran.stdout == "{'total': 4.0}\n" and "Traceback" not in ran.stderr
    assert_all_end(tmp_path / "pids", 2)


@pytest.mark.exhaustive
def test_shared_servers_end_with_a_run_that_python_started(make_config, tmp_path):
    env = {"name": "verifiers", "id": COUNTING, "taskset": {"counter": {"pids": str(tmp_path / "pids")}}}
    assert evaluate(make_config(env=env, model=TEMPLATED))["val/episodes"] == 1
    assert_all_end(tmp_path / "pids", 2)


@pytest.mark.exhaustive
def test_a_tool_server_that_dies_is_not_blamed_on_the_model():
    (episode,) = play(counting(13), COUNTING, {"taskset": {"task": {"counter": {}}}}, outage_wait=0)
    assert episode.forfeit is None and "ConnectionError: ToolsetError: A tool server failed" in episode.error


@pytest.mark.parametrize(
    ("reply", "env", "cause"),
    [
        ("raise", {}, "the rubric is broken"),
        ("nan", {}, "The reward right of .* must be a finite number"),
        ("slow", {"options": {"agent": {"timeout": {"scoring": 0.1}}}}, "not scored, as it ended with scoring_timeout"),
        ("1", {"success": "rigth"}, "no reward or metric 'rigth'. Did you mean 'right'"),
        ("1", {"options": {"id": "best-of-n", "n": 2}}, "It ran 2 times"),
        ("script httpx<0.1", {}, "Run `pip install 'httpx<0.1'`"),
        ("judge", {}, "made a client for .* in Prime Intellect's cloud"),
        ("sandbox", {}, "made a PrimeRuntime"),
        ("tunnel", {}, "made a PrimeTunnel"),
    ],
)
def test_an_environment_that_fails_or_reaches_for_the_cloud_loses_the_episode(reply, env, cause):
    (episode,) = play(reply, env=env)
    assert episode.forfeit is None and re.search(cause, episode.error)


def test_a_full_context_is_scored():
    (episode,) = play("x", GUESSING, {"max_tasks": 20}, context=150, max_tokens=8, max_turns=30)
    assert (episode.error, episode.forfeit, episode.rewards) == (None, None, {"found": 0})
    assert 1 < len(episode.turns) < 30


def test_a_prompt_may_be_messages(tmp_path):
    asked = 'f"What is {n} + 1?"'
    (tmp_path / "chatty.py").write_text(Path(SUMS).read_text().replace(asked, f"[vf.UserMessage(content={asked})]"))
    assert play(adding, str(tmp_path / "chatty.py"))[0].success


def test_a_notice_says_that_there_is_no_shell_unless_the_harness_is_named(caplog):
    load(options={"agent": {"harness": {"id": "null"}}})
    assert "shell" not in caplog.text
    load(val_taskset={"first": 100})
    assert caplog.text.count("without the shell") == 1


def test_a_script_runs_with_the_installed_packages():
    assert play("script httpx")[0].rewards["right"] == 1


def test_an_episode_is_replayed_after_an_outage():
    load()
    outages = sys.modules["sums"].SumTask.outages
    outages.append(ConnectionResetError("by the judge"))
    (episode,) = play(adding)
    assert (outages, episode.error, episode.success) == ([], None, True)


def test_a_judge_and_a_simulated_user_are_models_of_the_users_own(serve, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "theirs")
    lines = iter(["What is 2 + 1?", "###DONE###"])
    other = serve(lambda _, body: (200, streamed(next(lines)) if body.get("stream") else completion("yes")))
    client = {"base_url": other.url, "api_key_var": "OTHER_KEY"}
    judge = {"id": "reference", "question_field": "answer", "weight": 5} | client
    user = {"model": "other", "client": {"type": "eval"} | client}
    (episode,) = play(
        adding, env={"taskset": {"task": {"judges": [judge]}}, "options": {"id": "user-sim", "user": user}}
    )
    assert (episode.error, [turn.content for turn in episode.turns]) == (None, ["3"])
    assert (episode.rewards["reference"], episode.metrics["user_turns"], episode.success) == (1, 2, True)
    assert [key for *_, key in other.requests] == ["Bearer theirs"] * 3


def test_another_roles_refused_call_is_no_forfeit(serve):
    replies = iter([(200, streamed("What is 2 + 1?")), (400, {"error": {"message": "no"}})])
    user = {"model": "other", "client": {"type": "eval", "base_url": serve(lambda *_: next(replies)).url}}
    (episode,) = play(adding, env={"options": {"id": "user-sim", "user": user}})
    assert episode.forfeit is None and "Error 400 from another role's model" in episode.error


@pytest.mark.exhaustive
def test_a_shell_on_this_machine_works_once_it_is_asked_for():
    agent = {"harness": {"id": "bash"}, "runtime": {"type": "subprocess"}}
    (episode,) = play(adding, env={"options": {"agent": agent}})
    assert (episode.error, episode.success) == (None, True)
    assert [tool["function"]["name"] for tool in episode.tools] == ["bash", "edit"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"options": {"agent": {"runtime": {"type": "prime"}}}}, "env.options.agent.runtime.type is prime, which"),
        ({"options": {"agent": {"runtime": {"type": "modal"}}}}, "is modal, which would send episodes through"),
        ({"options": {"agent": {"client": {"type": "eval"}}}}, "agent.client.base_url is .*Prime Intellect's cloud"),
        ({"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "env.taskset.task.judges.0.base_url is .*cloud"),
        ({"val_taskset": {"task": {"judges": [{"id": "decision"}]}}}, "judges.0.base_url is .*cloud"),
        ({"name": COUNTING, "taskset": {"counter": {"runtime": {"type": "prime"}}}}, "counter.runtime.type is prime"),
        ({"options": {"interception": {"type": "server"}}}, "stay on loopback"),
        ({"options": {"agent": {"harness": {"id": "bash"}}}}, "runs the model's commands. Set env.options.agent.run"),
        ({"options": {"agent": {"harness": {"id": "codex"}, "runtime": {"type": "subprocess"}}}}, "needs a container"),
        ({"taskset": {"image": "python"}}, "needs a container"),
        ({"options": {"id": "user-sim"}}, "Exactly one of the roles assistant, user is trained"),
        ({"options": {"id": "user-sim", "user": {"client": ON_LOOPBACK}}}, "Set env.options.user.model"),
        ({"options": {"agent": {"model": "other"}}}, "Set env.options.agent.model to null"),
        ({"options": {"agent": {"retries": {"max_retries": 1}}}}, "a failed attempt would be trained on"),
        ({"taskset": {"frist": 1}}, "env.taskset.frist: Extra inputs"),
        ({"options": {"taskset": {}}}, "its options in env.taskset"),
        ({"max_tasks": 1}, "Every question in .* give other env.val_taskset"),
        ({"data": "rows.jsonl"}, "Unknown key env.data"),
        ({"tools": "tests.support.chat:add"}, "its own tools"),
        ({"name": "someone/not-installed"}, "No module named 'not_installed'. Install it first"),
        ({"name": "missing.py"}, "there is no file"),
        ({"name": "json"}, "must be written for verifiers.v1"),
    ],
)
def test_what_cannot_work_or_would_leave_this_machine_is_refused_at_once(options, message, attempts):
    with pytest.raises(UserError, match=message):
        load(**options)
    assert not [attempt for attempt in attempts() if attempt["event"] == "socket.connect"]


@pytest.mark.parametrize(
    ("name", "runtime", "message"),
    [
        ("pins_prime", "prime", "player.runtime.type is prime"),
        ("pins_docker", "docker", "To allow that, set env.options.player.runtime.type=docker"),
        ("Capital", "subprocess", "rename Capital.py"),
        ("random", "subprocess", "is already the name of"),
    ],
)
def test_an_environments_own_settings_are_checked_too(tmp_path, name, runtime, message):
    file = tmp_path / f"{name}.py"
    file.write_text(
        Path(GUESSING).read_text().replace("AgentConfig()", f"AgentConfig(runtime={{'type': {runtime!r}}})")
    )
    with pytest.raises(UserError, match=message):
        load(str(file), max_tasks=10)
    if name.startswith("pins"):
        assert load(str(file), max_tasks=10, options={"player": {"runtime": {"type": "subprocess"}}}).counts["val"] == 1


def test_plan_play_and_eval(make_config, tiny_model, monkeypatch, capsys):
    env = {"name": "verifiers", "id": SUMS, "success": "letters"}
    settings = "sokoban", f"model.name={tiny_model}", f"model.chat_template={TEMPLATE}", f"env={json.dumps(env)}"
    assert main(["plan", *settings]) == 0
    monkeypatch.setattr(sys, "stdin", io.StringIO("no\n"))
    assert main(["play", *settings]) == 0
    shown = capsys.readouterr().out
    assert "What is " in shown and shown.endswith("── return 0.04, success\n")
    report = evaluate(make_config(env=env, model=TEMPLATED), samples=2)
    assert (report["val/episodes"], report["pass@2"]) == (8, 1) and report["val/metrics/letters"] > 0


@pytest.mark.exhaustive
def test_two_ranks_play_what_one_does(make_config, tmp_path, attempts):
    config = make_config(env={"name": "verifiers", "id": SUMS}, model=TEMPLATED, train={"steps": 1})
    alone = train(config)[-1]
    command = "train", f"{config.output_dir}/config.yaml", f"output_dir={tmp_path}/two", "--nproc", "2"
    subprocess.run([sys.executable, "-m", "fastragen", *command], check=True, cwd=ROOT)
    both = read_lines(tmp_path / "two/metrics.jsonl")[-1]
    keys = "train/episodes", "train/reward", "train/metrics/letters"
    assert [both[key] for key in keys] == [alone[key] for key in keys]
    # torch's launcher looks up this machine's own name, and does without it.
    assert {own["target"] for own in attempts() if not own["is_local"]} <= {socket.gethostname()}
    (tmp_path / "attempts.jsonl").write_text("")
