"""MCP servers as `env.tools`: their tools and results, their outages, their secrets, and their processes."""

import base64
import io
import json
import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from PIL import Image

import fastragen
from fastragen.cli.program import main
from fastragen.config.loading import build_config, dump_config
from fastragen.config.schema import EnvConfig
from fastragen.data.messages import pictures_of
from fastragen.envs.task.registry import find_task, load_task
from fastragen.envs.task.tool_servers import stopping_servers
from fastragen.errors import UserError
from fastragen.rollout import batch
from fastragen.run.resuming import changed_settings, check_settings
from tests.support import mcp_bare
from tests.support.chat import END, TEMPLATE, Asking, EachItsOwn, add, call, echo, play_chat
from tests.support.helpers import ROOT, read_lines, write_rows
from tests.support.jobs import running
from tests.support.synthetic import random_model, save_model

SDK = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
BARE = [sys.executable, "-S", mcp_bare.__file__]
ANSWER = f"5{END}"
KEY = "tr0ub4dor-and-3-horses"


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(batch, "PAUSE", 0.05)
    with stopping_servers():
        yield


def tools_of(*given):
    return {tool.name: tool for tool in load_task(EnvConfig(name=Asking, tools=list(given))).tools}


def shown(tool, **arguments):
    return tool.run(arguments, 20)[0]


def asking(name, **arguments):
    return [call(name, json.dumps(arguments)) + END, ANSWER]


def play(replies, server, **settings):
    return play_chat(replies, {"tools": [{"mcp": server}]}, **settings)


def results(episodes):
    return [episode.error or episode.turns[0].calls[0].result for episode in episodes]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running_servers():
    children = psutil.Process().children(recursive=True)
    return [own.pid for own in children if is_alive(own.pid) and {SDK[-1], BARE[-1]} & set(own.cmdline())]


class Hosted:
    """The SDK's server on a port of its own, where it can be started again."""

    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.start()

    def start(self):
        self.process = subprocess.Popen([*SDK, str(self.port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(lambda: psutil.Process(self.process.pid).net_connections())

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def hosted():
    server = Hosted()
    yield server
    server.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.keys.add(self.headers["Authorization"])
        answer = mcp_bare.answer_to(message)
        status = 200 if answer else 202
        if self.path != "/mcp" or self.headers["Mcp-Session-Id"] not in (None, server.session):
            status = 404
        elif message["method"] == "tools/call" and server.faults:
            status = server.faults.pop(0)
        if status == "restart":
            server.session += "+"
        if isinstance(status, int):
            self.send_response(status)
            self.send_header("Content-Type", "application/json" if status == 200 else "text/plain")
            self.send_header("Mcp-Session-Id", server.session)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode() if status == 200 else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def bare_http():
    """A server with sessions, whose next calls meet its `faults`: a status, or a hang-up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.faults, server.keys, server.session = [], set(), "first"
        server.url = f"http://localhost:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with stopping_servers():
            yield server
        server.shutdown()


def test_every_page_of_tools_is_offered_beside_functions():
    (episode,) = play_chat(
        [call("words") + call("echo", '{"text": "hi"}') + END, ANSWER], {"tools": [{"mcp": [*BARE, 8]}, echo]}
    )
    assert [schema["function"]["name"] for schema in episode.tools] == [*mcp_bare.TOOLS, "echo"]
    assert episode.tools[0]["function"]["parameters"] == {"type": "object", "properties": {}}
    assert [(own.result, own.failure) for own in episode.turns[0].calls] == [("['8']", None), ("hi", None)]
    assert episode.total_reward == 1


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_sdks_server_answers_many_episodes_at_once(transport, request):
    server = request.getfixturevalue("hosted").url if transport == "http" else shlex.join(SDK)
    lists = call("letters", '{"count": 0}') + call("letters", '{"count": -1}')
    sums = call("add", '{"a": 2, "b": 3}') + call("add", '{"a": "two"}')
    engine = EachItsOwn([lists + sums + END, ANSWER], *[asking("meet", count=127)] * 127)
    episodes = play(engine, server, groups=range(128), max_tokens=999)
    assert results(episodes[1:]) == ["met"] * 127
    empty, refused, summed, wrong = episodes[0].turns[0].calls
    assert (empty.result, summed.result, summed.failure) == ("[]", "5", None)
    assert (refused.failure, wrong.failure) == ("error", "error")
    assert "too few" in refused.result and "valid integer" in wrong.result
    assert episodes[0].tools[0]["function"]["description"] == "Add two numbers."


@pytest.mark.slow
def test_a_result_of_megabytes_comes_through(hosted):
    assert len(shown(tools_of({"mcp": hosted.url})["letters"], count=3).text) > 2_000_000


@pytest.mark.slow
def test_a_command_that_refuses_the_older_handshake_gets_the_newer():
    refusal = "import json; print(json.dumps({'jsonrpc': '2.0', 'id': json.loads(input())['id'], 'error': %r}))"
    refuse = shlex.join([sys.executable, "-c", refusal % {"code": -32601, "message": "Method not found"}])
    choice = f"case $line in *initialize*) {refuse};; *) {shlex.join(SDK)};; esac"
    server = f'read -r line; (printf "%s\\n" "$line"; cat) | {choice}'
    assert shown(tools_of({"mcp": server})["add"], a=2).text == "3"


def test_what_the_model_is_shown_of_each_kind_of_result():
    say = tools_of({"mcp": BARE})["say"]
    texts = [{"type": "text", "text": word} for word in ("a", "b")]
    link = {"type": "resource_link", "name": "notes", "uri": "file:///notes"}
    for result, expected in [
        ({"content": texts, "structuredContent": {"result": ["a", "b"]}}, "a\nb"),
        ({"content": [], "structuredContent": {"é": 1}}, '{"é": 1}'),
        ({"content": []}, ""),
        ({"content": [{"type": "resource", "resource": {"uri": "file:///notes", "text": "milk"}}]}, "milk"),
        ({"content": [link]}, '{"name": "notes", "uri": "file:///notes", "type": "resource_link"}'),
        ({"content": [{"type": "audio", "data": "AAAA", "mimeType": "a/b"}]}, '{"type": "audio", "mime_type": "a/b"}'),
    ]:
        output = shown(say, result=result)
        assert (output.text, output.failed) == (expected, False)
    file = io.BytesIO()
    Image.new("RGB", (3, 2)).save(file, "PNG")
    image = {"type": "image", "data": base64.b64encode(file.getvalue()).decode(), "mimeType": "image/png"}
    (picture,) = pictures_of(shown(say, result={"content": [texts[0], image]}).text)
    assert picture.pixels().size == (3, 2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"result": {"content": [{"type": "text", "text": "no such city"}], "isError": True}}, "Error: no such city"),
        ({"error": {"code": -32602, "message": "city is missing"}}, "Error: city is missing"),
        ({"error": {"code": -32603, "message": "it threw"}}, "Error: it threw"),
    ],
)
def test_a_tools_error_is_shown_to_the_model_which_goes_on(arguments, expected):
    (episode,) = play(asking("say", **arguments), BARE)
    (made,) = episode.turns[0].calls
    assert (made.failure, made.result, episode.error, episode.total_reward) == ("error", expected, None, 1)


def test_text_that_cannot_be_sent_costs_only_its_call():
    tools = tools_of({"mcp": BARE})
    before = shown(tools["pid"])
    assert shown(tools["variable"], name="\ud800").failed
    assert shown(tools["pid"]) == before


def test_a_malformed_result_is_not_the_models_mistake():
    (episode,) = play(asking("say", result={"content": 5}), BARE)
    assert "ValidationError" in episode.error and not episode.usable


def test_an_image_for_a_model_that_cannot_see_is_explained():
    image = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    with pytest.raises(UserError, match="The task gives images"):
        play(asking("say", result={"content": [image]}), BARE)


def test_only_chooses_tools_and_so_mends_a_clash():
    assert list(tools_of({"mcp": BARE, "only": ["pid"]}, {"mcp": BARE, "only": ["say"]}, add)) == ["pid", "say", "add"]
    with pytest.raises(UserError, match=r"Two tools are named say.*env\.tools\.0 has one.*env\.tools\.1 has one"):
        tools_of({"mcp": BARE}, {"mcp": BARE})
    with pytest.raises(UserError, match=r"env\.tools\.0\.only: the server has no tool 'sayy'\. Did you mean 'say'"):
        tools_of({"mcp": BARE, "only": ["sayy"]})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mpc": "python server.py"}, r"Unknown key env\.tools\.0\.mpc\. Did you mean 'mcp'"),
        ({"mcp": {"command": "python"}}, "a URL, a shell line, or a list"),
        ({"mcp": []}, "a URL, a shell line, or a list"),
        ({"mcp": "localhost:8000/mcp"}, "must begin with http://"),
        ({"mcp": "ws://localhost/mcp"}, "must be like http://"),
        ({"mcp": "http://localhost/mcp", "env": {"A": "b"}}, "env is for a command"),
        ({"mcp": "python server.py", "headers": {"A": "b"}}, "headers are for a URL"),
        ({"mcp": "http://localhost/mcp", "headers": {"X-Team": "red\n"}}, "'X-Team' must be one line"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(given, message):
    with pytest.raises(UserError, match=message):
        find_task(EnvConfig(name=Asking, tools=given))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mcp": "echo no module named sums >&2; exit 1"}, r"env\.tools\.0 did not start.*\n.*\nno module named sums$"),
        ({"mcp": ["no-such-program"]}, "no-such-program.* not found"),
        ({"mcp": "echo --key $UNSET_KEY"}, "UNSET_KEY"),
        ({"mcp": "cat > /dev/null", "start_timeout": 0.2}, r"within start_timeout \(0\.2 s\)"),
    ],
)
def test_a_server_that_does_not_start_is_explained(given, message):
    with pytest.raises(UserError, match=message):
        tools_of(given)


def test_a_wrong_url_is_explained(bare_http):
    with pytest.raises(UserError, match="could not be reached: HTTP 404"):
        tools_of({"mcp": bare_http.url + "/other"})
    with socket.socket() as unheard, pytest.raises(UserError, match="could not be reached: ConnectError"):
        unheard.bind(("127.0.0.1", 0))
        tools_of({"mcp": f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp"})


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "fastragen.envs.task.mcp.server", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(UserError, match="needs the `mcp` extra: run `pip install 'mcp>=2,<3' psutil`"):
        tools_of({"mcp": BARE})


def test_a_server_that_dies_is_started_again_and_its_episodes_replayed(tmp_path, caplog):
    episodes = play(asking("die", marker=str(tmp_path / "died")), BARE, groups=range(4))
    assert results(episodes) == ["alive"] * 4
    assert "out of cheese" in caplog.text and "played again" in caplog.text


def test_a_call_that_always_kills_the_server_costs_its_episode():
    episodes = play(EachItsOwn(asking("die"), [ANSWER], [ANSWER]), BARE, groups=range(3))
    assert "out of cheese" in episodes[0].error
    assert "env.tools.0 failed in a call of die" in episodes[0].error.splitlines()[-1]
    assert [episode.usable for episode in episodes] == [False, True, True]


@pytest.mark.parametrize(
    ("change", "cause"), [("sys.exit(1)", "did not start"), ("del TOOLS['die']", "no longer has the tool")]
)
def test_a_server_that_does_not_come_back_as_it_was_fails_the_batch(change, cause, tmp_path):
    marker = tmp_path / "died"
    script = tmp_path / "server.py"
    guard = f"if Path({str(marker)!r}).exists():\n    {change}\nif __name__"
    script.write_text((ROOT / "tests/support/mcp_bare.py").read_text().replace("if __name__", guard))
    (episode,) = play(asking("die", marker=str(marker)), [*BARE[:-1], str(script)], outage_wait=0.2)
    assert cause in episode.error.splitlines()[-1]


def test_a_death_between_calls_costs_no_episode(caplog):
    pid = tools_of({"mcp": BARE})["pid"]
    first = int(shown(pid).text)
    os.kill(first, signal.SIGKILL)
    eventually(lambda: "is lost" in caplog.text)
    assert int(shown(pid).text) != first


@pytest.mark.slow
def test_a_server_that_hangs_is_replaced(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fastragen.envs.task.mcp.server._TO_ANSWER", 0.3)
    before = running_servers()
    assert results(play(asking("hang", marker=str(tmp_path / "hung")), BARE, env_timeout=0.7)) == ["awake"]
    assert "did not answer for 0.3 s" in caplog.text
    assert len(running_servers()) == len(before) + 1


def test_a_call_that_times_out_is_an_outage_but_leaves_a_sound_server_running(caplog):
    episodes = play(EachItsOwn(asking("ignore"), [ANSWER], [ANSWER]), BARE, groups=range(3), env_timeout=0.3)
    assert "did not answer a call of ignore within rollout.env_timeout" in episodes[0].error
    assert "played again" in caplog.text and "is lost" not in caplog.text


@pytest.mark.parametrize("faults", [[500], [401], [429, 503, 503], ["hang up"], ["restart"]], ids=str)
def test_a_fault_in_http_is_an_outage(faults, bare_http, caplog):
    bare_http.faults += faults
    assert results(play(asking("pid"), bare_http.url)) == [str(os.getpid())]
    assert not bare_http.faults and "played again" in caplog.text
    assert ("is lost" in caplog.text) == (faults == ["restart"])


@pytest.mark.slow
def test_a_url_is_waited_for_while_its_server_restarts(hosted, tmp_path):
    restart = threading.Thread(target=lambda: (hosted.process.wait(60), hosted.start()))
    restart.start()
    episodes = play(asking("die_once", marker=str(tmp_path / "died")), hosted.url, groups=range(3))
    restart.join()
    assert results(episodes) == ["alive"] * 3


def test_headers_are_sent_and_no_proxy_is_asked_for_loopback(bare_http, serve, monkeypatch):
    proxy = serve(lambda *_: (502, b""))
    for name in ("http_proxy", "all_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert not shown(tools_of({"mcp": bare_http.url, "headers": {"Authorization": f"Bearer {KEY}"}})["pid"]).failed
    assert (bare_http.keys, proxy.requests) == ({f"Bearer {KEY}"}, [])


def test_a_command_gets_the_environment_but_only_the_secrets_that_it_is_given(monkeypatch):
    for name, value in {"COLOUR": "red", "OTHER_API_KEY": "1234", "SHOP_API_KEY": "5678", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    tools = tools_of({"mcp": shlex.join(BARE) + " --key ${SHOP_API_KEY}", "env": {"MAP_TOKEN": "abcd", "PORT": 80}})
    seen = [
        shown(tools["variable"], name=name).text for name in ("COLOUR", "OTHER_API_KEY", "RANK", "MAP_TOKEN", "PORT")
    ]
    assert seen == ["red", "None", "None", "abcd", "80"]
    assert shown(tools["words"]).text == "['--key', '5678']"


def test_what_a_server_prints_stays_off_the_console(capfd, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest's would take what Python otherwise prints
    assert shown(tools_of({"mcp": BARE})["chatter"]).text == "said"
    assert capfd.readouterr() == ("", "")


def config_with(*tools):
    return build_config({"model": {"name": "none"}, "env": {"name": "sokoban", "tools": list(tools)}}, [])


def test_secrets_are_neither_saved_nor_printed(monkeypatch):
    monkeypatch.setenv("TEAM", "the-blue-team-of-2031")
    config = config_with(
        {"mcp": f"export SHOP_KEY=a{KEY}; echo bad keys $SHOP_KEY $MAP_TOKEN >&2", "env": {"MAP_TOKEN": f"b{KEY}"}},
        {"mcp": f"http://localhost/mcp?key=c{KEY}", "headers": {"X-API-Key": f"d{KEY}", "X-Team": "${TEAM}"}},
    )
    assert config.env.tools[1]["headers"]["X-Team"] == "the-blue-team-of-2031"
    saved = dump_config(config)
    assert KEY not in saved and "blue" not in saved and "${TEAM}" in saved
    assert "echo" not in str(config.shareable())
    with pytest.raises(UserError, match="bad keys <secret-left-out> <secret-left-out>"):
        load_task(config.env)


def test_on_resuming_a_server_may_move_but_the_tools_may_not_change(tmp_path):
    url, command = {"mcp": "http://a:1/mcp"}, {"mcp": "python server.py"}
    old = config_with(url, command, "tools.py:add")
    moved = {"mcp": "http://b:2/mcp", "headers": {"X-Team": "red"}}
    changes = changed_settings(old, config_with(moved, command | {"start_timeout": 5}, "tools.py:add"))
    assert changes["env.tools.0.url"] == (url["mcp"], moved["mcp"])
    check_settings(changes, tmp_path)
    for tools in [
        (url, {"mcp": "python other.py"}, "tools.py:add"),
        (url | {"only": ["add"]}, command, "tools.py:add"),
        (url, command, "tools.py:other"),
        (url, command, "tools.py:add", moved),
    ]:
        with pytest.raises(UserError, match=r"env\.tools.*--resume"):
            check_settings(changed_settings(old, config_with(*tools)), tmp_path)


@pytest.mark.parametrize("ending", ["stop", "death"])
def test_a_servers_children_end_with_it(ending):
    with stopping_servers():
        pids = json.loads(shown(tools_of({"mcp": BARE})["spawn"]).text)
        assert all(map(is_alive, pids))
        if ending == "death":
            os.kill(pids[0], signal.SIGKILL)
            eventually(lambda: not any(map(is_alive, pids)))
    eventually(lambda: not any(map(is_alive, pids)))


def test_an_error_in_the_python_api_stops_the_server(make_config, tmp_path):
    before = running_servers()
    with pytest.raises(UserError, match=r"model\.name"):
        fastragen.train(make_config(env={"tools": [{"mcp": BARE}]}, model={"name": str(tmp_path)}))
    assert running_servers() == before


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill -9"])
def test_no_process_outlives_a_run_that_is_ended(number, status, make_config, tmp_path):
    # Once its input ends, this server goes on, as does a child outside its group.
    server = f"setsid sleep 300 & {shlex.join(BARE)}; sleep 300"
    config = make_config(model={"chat_template": str(TEMPLATE)}, env={"tools": [{"mcp": server}]}, train={"steps": 999})
    with running(config) as job:
        job.wait_until((tmp_path / "run/config.yaml").exists)
        (trainer,) = job.workers()
        started = [own.pid for own in psutil.Process(trainer).children(recursive=True)]
        os.kill(trainer, number)
        job.expect(status)
    assert len(started) >= 4
    eventually(lambda: not any(map(is_alive, started)))


@pytest.fixture(scope="module")
def warmed(tmp_path_factory, hosted):
    """A config without tools, whose tiny model has learnt to call `add`, and then to answer 5 or 6."""
    folder = tmp_path_factory.mktemp("warmed")
    question = {"role": "user", "content": "2 + 3?"}
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 4}}}]}
    chats = [
        {"messages": [question, asked, {"role": "tool", "content": "5"}, {"role": "assistant", "content": answer}]}
        for answer in "56"
    ]
    # Listing the tools by name alone keeps the prompt short.
    (folder / "names.jinja").write_text(TEMPLATE.read_text().replace("tool.function | tojson", "tool.function.name"))
    config = {
        "model": {"name": save_model(folder, random_model()), "chat_template": str(folder / "names.jinja")},
        "env": {"name": "tests.support.chat:Asking"},
        "rollout": {"prompts": 2, "group_size": 8, "max_turns": 2, "max_tokens": 80},
        "train": {"steps": 2, "lr": 1e-4},
        "eval": {"every": 0, "episodes": 4},
        "collapse": {"every": 0},
    }
    lessons = {"sft.data": write_rows(folder, chats), "train": {"steps": 100, "lr": 2e-2, "mini_batch": 2}}
    run = fastragen.sft(config, overrides=lessons | {"env.tools": [{"mcp": hosted.url}], "output_dir": folder / "sft"})
    (folder / "config.yaml").write_text(json.dumps(config | {"model": {"name": str(run.model_dir)}}))
    return str(folder / "config.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_server_trains_with_only_its_command_or_url_set(transport, warmed, hosted, tmp_path):
    before = running_servers()
    server = hosted.url if transport == "http" else shlex.join(SDK)
    assert main(["train", warmed, f"env.tools=[{{mcp: '{server}'}}]", f"output_dir={tmp_path}"]) == 0
    rows = [row for row in read_lines(tmp_path / "metrics.jsonl") if row["step"]]
    assert len(rows) == 2
    assert all(row["train/tools/add/calls"] - row["train/tools/add/failures"] > 0.5 for row in rows)
    assert all(row["train/grad_norm"] > 0 and 0 < row["train/success"] < 1 for row in rows)
    assert running_servers() == before


@pytest.mark.slow
def test_resume_eval_and_play_use_the_server(warmed, hosted, tmp_path, monkeypatch, capsys):
    settings = [warmed, f"env.tools=[{{mcp: '{hosted.url}'}}]", f"output_dir={tmp_path}"]
    assert main(["train", *settings, "train.steps=1"]) == 0
    assert main(["train", *(own.replace("127.0.0.1", "localhost") for own in settings), "--resume"]) == 0
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["step"] == 2
    capsys.readouterr()
    assert main(["eval", *settings, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val/tools/add/calls"] > 0.5
    monkeypatch.setattr(sys, "stdin", io.StringIO("add(1200, 34)\n5\n"))
    assert main(["play", *settings]) == 0
    assert "1234" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_rank_has_a_server_of_its_own_and_the_launcher_keeps_none(warmed, tmp_path):
    log = tmp_path / "servers"
    server = f"echo start >> {log}; {shlex.join(SDK)}; echo end >> {log}"
    settings = [f"env.tools=[{{mcp: '{server}'}}]", f"output_dir={tmp_path / 'run'}", "--nproc=2"]
    subprocess.run([sys.executable, "-m", "fastragen", "train", warmed, *settings], cwd=ROOT, check=True)
    assert log.read_text().split() == ["start", "end", "start", "start", "end", "end"]
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["train/tools/add/calls"] > 0.5
