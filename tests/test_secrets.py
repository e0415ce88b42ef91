"""A secret in a config is never written or printed, and `${NAME}` reads the environment."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import yaml

import fastragen
from fastragen import redaction
from fastragen.cli.program import main
from fastragen.config.loading import build_config, dump_config, load_config, load_saved_config
from fastragen.config.purposes import for_warm_start
from fastragen.config.schema import Config
from fastragen.errors import RunError, UserError
from fastragen.redaction import HIDDEN, redacted, remember_secrets, without_secrets
from tests.support.chat import END, call, play_chat
from tests.support.helpers import ROOT, read_lines
from tests.support.jobs import PYTHON, run
from tests.support.tiers import exhaustive_case, slow_case

KEY = "Zq8x-7Wv3Tn5Ub2Ykp"
STORED_KEY = "sk-as-a-release-stored-it"  # in the config of the chat run under tests/release


@pytest.fixture(autouse=True)
def in_a_fresh_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(redaction, "_remembered", set())


def config_with(**env):
    return build_config({"model": {"name": "m"}, "env": {"name": "own.py:Task"} | env})


def files_holding(text, folder="."):
    return [str(path) for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def judge(completions, api_key, **_):
    """Fails for one group in three, with an error that quotes its key, as some servers' do."""
    judge.keys.append(api_key)
    if len(judge.keys) % 3 == 0:
        raise ValueError(f"Incorrect API key provided: {api_key}")
    return list(range(len(completions)))


judge.keys = []


def judged(key):
    return {"reward": {"judge": {"function": "tests.test_secrets:judge", "kwargs": {"api_key": key}}}}


@pytest.mark.parametrize(
    "name",
    [
        "key", "token", "secret", "password", "api_key", "apiKey", "API_KEY", "apikey", "access_token", "hf_token",
        "judge_key", "client_secret", "Authorization", "x-api-key", "credentials", "AWS_SECRET_ACCESS_KEY",
        "aws_access_key_id", "PGPASSWORD", "db_pass", "api_key_2", "openaiApiKey", "auth", "Cookie", "answer_key",
        "HFTOKEN", "token_judge", "bearer", "secret_value",
    ],
)  # fmt: skip
def test_a_value_under_such_a_name_is_hidden_at_any_depth(name):
    assert redacted({"a": [{"b": {name: KEY, "other": "x"}}]}) == {"a": [{"b": {name: HIDDEN, "other": "x"}}]}


@pytest.mark.parametrize(
    ("values", "saved"),
    [
        ({"credentials": {"user": "me", "pin": ["abc"]}}, {"credentials": {"user": "…", "pin": ["…"]}}),
        ({"password": 123456}, {"password": "…"}),
        ({"token": "pear", "secret": "pear", "db_pass": "pear", "key": "my_secret", "keys": ["pear", "hunter2"]},
         {"token": "…", "secret": "…", "db_pass": "…", "key": "…", "keys": ["…", "…"]}),
        ({"api_key:abc": None}, {"api_key:…": None}),
        ({"headers": [["x-api-key", "abc"], "Authorization: Bearer abc"]},
         {"headers": [["x-api-key", "…"], "Authorization: Bearer …"]}),
        ({"header": "Bearer abc"}, {"header": "Bearer …"}),
        ({"url": "https://me:p@ss@host/v1?a=1&key=abc&b=2"}, {"url": "https://me:…@host/v1?a=1&key=…&b=2"}),
        ({"repository": "https://abc@host/x.git"}, {"repository": "https://…@host/x.git"}),
        ({"database": "host=db password=abc port=1"}, {"database": "host=db password=… port=1"}),
        ({"options": '{"api_key": "a b", "n": 1}'}, {"options": '{"api_key": "…", "n": 1}'}),
        ({"judge": "sk-proj-" + "aB3" * 10}, {"judge": "…"}),
        ({"command": "KEY=abc A=1 run --api-key def --token='g h' -n 2"},
         {"command": "KEY=… A=1 run --api-key … --token='…' -n 2"}),
        ({"command": 'curl -u me:abc -H "Authorization: Bearer def" host'},
         {"command": 'curl -u me:… -H "Authorization: Bearer …" host'}),
        ({"command": ["run", "--key", "abc", "--password=def", "x"]},
         {"command": ["run", "--key", "…", "--password=…", "x"]}),
    ],
    ids=lambda values: next(iter(values)),
)  # fmt: skip
def test_a_secret_within_a_value_is_hidden(values, saved):
    saved = json.loads(json.dumps(saved, ensure_ascii=False).replace("…", HIDDEN))
    assert redacted(values) == saved == redacted(saved)


def test_what_is_no_secret_is_kept():
    values = {
        "max_tokens": 5, "token_budget": "auto", "token_variable": "TASK_TOKEN", "eos_token": "end", "key": 3,
        "stop_token": "STOP", "stop_tokens": ["a", "b"], "tool_token": "<|tool|>", "answer_key": "solution",
        "prompt_key": "extra_info.question", "keyword": "x", "monkey": "x", "secretary": "x", "tokenizer": "gpt2",
        "secret": True, "password": None, "token": "", "api_key_file": "key.txt", "key_column": "id",
        "tasks": {"door_key": {"name": "gymnasium", "id": "DoorKey"}}, "reward": {"has_key": "own.py:has_key"},
        "instruction": "The secret: use sorted(x, key=len), and pass the key to the Bearer of the token.",
        "command": 'curl -H "Authorization: Bearer $OPENAI_API_KEY" ${OPENAI_BASE_URL} --max-tokens 9 --key "${K}"',
        "url": "http://localhost:8000/v1?model=a", "output_dir": "runs/sk-a-long-name-for-an-experiment",
    }  # fmt: skip
    assert redacted(values) == values


@pytest.mark.parametrize(
    "options",
    [
        {"key": "answer"},
        {"required_keys": ["name", "date_of_birth"], "gold_key": "extra_info.solution"},
        {"yes_token": "Yes", "halt_token": "DONE", "final_token": "####"},
        {"secret_word": "apple"},
        {"command": "docker run --user 1000:1000 image python -u agents.run:main --gold-key solution"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_only_looks_like_a_secret_is_saved_and_shown(options):
    config = config_with(**options)
    assert build_config(yaml.safe_load(dump_config(config))) == config
    assert without_secrets(repr(options)) == repr(options)


def test_a_secret_is_found_in_text_even_if_it_is_cut_short(monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "from-the-environment")
    remember_secrets({"api_key": KEY, "password": "pear", "headers": {"Authorization": "Bearer a\\b-c"}})
    text = f"{KEY!r:.15} and {KEY}, 'pear' but not a pear tree, " + repr("a\\b-c") + ", from-the-environment"
    assert without_secrets(text) == "'X and X, 'X' but not a pear tree, 'X', X".replace("X", HIDDEN)
    load_config("quickstart")
    assert without_secrets(f"'pear' {KEY}") == f"'pear' {HIDDEN}"


@pytest.mark.parametrize(
    "arguments",
    [
        [f"env.api_key=*{KEY}"],
        [f"env.api_key=!{KEY}"],
        [f"env.api_key=!!int {KEY}"],
        [f"env.reward={{kwargs: {{api_key: {KEY}}}"],
        [f"env.api_key:{KEY}"],
        [f"env.api_key={KEY}", "env.api_key.x=1"],
        [f"train=[{{token: {KEY}}}]"],
        [f"env.success_reward={{api_key: {KEY}}}"],
        [f"env={{name: agent, command: {{run: 1, token: {KEY}}}}}"],
        [f"env={{name: http, url: 'ftp://me:{KEY}@host'}}"],
        ["--api-key", KEY],
    ],
    ids=lambda arguments: arguments[0][:24],
)
def test_a_mistake_is_reported_without_the_secret(arguments, capsys):
    try:
        status = main(["train", "quickstart", "--dry-run", *arguments])
    except SystemExit as error:
        status = error.code
    assert status == 2
    assert KEY[:8] not in capsys.readouterr().err


def test_a_saved_config_says_which_secret_to_give(capsys):
    rewards = [{"function": "tests.test_secrets:judge", "kwargs": {"api_key": KEY}}]
    overrides = [f"env.reward={json.dumps(rewards)}", f"rollout.vllm.hf_token={KEY}"]
    assert main(["train", "quickstart", "--dry-run", *overrides]) == 0
    Path("saved.yaml").write_text(capsys.readouterr().out)
    assert not files_holding(KEY)
    for load in (lambda: load_config("saved.yaml"), lambda: Config(**yaml.safe_load(Path("saved.yaml").read_text()))):
        with pytest.raises(ValueError, match=r"in env\.reward\.0\.kwargs\.api_key and in rollout\.vllm\.hf_token\. "):
            load()
    given = load_config("saved.yaml", [f"env.reward.0.kwargs.api_key={KEY}", f"rollout.vllm.hf_token={KEY}"])
    assert given == load_config("quickstart", overrides)


def test_variables_are_read_and_saved_as_written(monkeypatch):
    for name, value in {"JUDGE": KEY, "lower": KEY, "SEED": "7", "ROOT": "/data/a b", "SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    env = {"name": "a:B", "api_key": "${lower}", "judge": "Bearer ${JUDGE}", "size": "${SIZE}", "word": "$${SIZE}"}
    env["command"] = ["run", "--key=${JUDGE}"]
    config = build_config({"model": {"name": "${ROOT}/model"}, "env": env}, [("seed", "${SEED}")])
    assert (config.seed, config.model.name) == (7, "/data/a b/model")
    assert config.env.model_extra == {
        "api_key": KEY, "judge": f"Bearer {KEY}", "size": "4", "word": "${SIZE}", "command": ["run", f"--key={KEY}"]
    }  # fmt: skip
    Path("saved.yaml").write_text(dump_config(config))
    saved = yaml.safe_load(Path("saved.yaml").read_text())
    assert (saved["env"], saved["seed"], saved["model"]["name"]) == (env, "${SEED}", "${ROOT}/model")
    assert saved["variables"] == {"ROOT": "/data/a b", "SEED": "7", "SIZE": "4"}
    assert load_config("saved.yaml") == config == build_config(config.as_given())

    monkeypatch.setattr(os, "environ", {})
    read = load_saved_config(Path("saved.yaml"))
    assert (read.seed, read.model.name, read.comparable()) == (7, "/data/a b/model", config.comparable())
    with pytest.raises(UserError, match=r"model\.name reads the environment variable ROOT, which is not set"):
        load_config("saved.yaml")


def test_a_variable_that_says_false_is_false(monkeypatch):
    monkeypatch.setenv("STRICT", "False")
    config = config_with(strict="${STRICT}", command=["run", "${STRICT}"])
    assert config.env.model_extra == {"strict": False, "command": ["run", "False"]}
    Path("saved.yaml").write_text(dump_config(config))
    assert load_saved_config(Path("saved.yaml")).comparable() == config.comparable()


def test_a_value_that_a_command_replaces_is_not_saved_as_its_variable(monkeypatch):
    monkeypatch.setenv("BONUS", "0.1")
    config = load_config("quickstart", ["algorithm.entropy_coef=${BONUS}"])
    assert for_warm_start(config).written_out()["algorithm"]["entropy_coef"] == 0


def test_shell_lines_instructions_and_templates_keep_their_own_variables(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("OPENAI_API_KEY", "not-the-episodes")
    for env in (
        {"command": "${HOME}/agent.sh"},
        {"command": "curl ${OPENAI_BASE_URL}/models ${NOT_SET}"},
        {"command": ["sh", "-c", "echo ${NOT_SET}", "${OPENAI_API_KEY}", "${ANTHROPIC_API_KEY}"]},
        {"instruction": "Print ${HOME} in bash.", "template": "${question}", "tag": "<hidden>", "formula": "${2}^{n}$"},
    ):
        config = config_with(**env)
        assert config.env.model_extra == env
        assert config.written_out()["env"] == {"name": "own.py:Task"} | env
    monkeypatch.setenv("LINE", "KEY=abc run ${OPENAI_MODEL}")
    assert config_with(command="${LINE}").env.command == "KEY=abc run ${OPENAI_MODEL}"


def test_an_unquoted_variable_in_braces_gets_the_fix():
    with pytest.raises(UserError, match="Put the value in quotes"):
        load_config("quickstart", ["env.kwargs={api_key: ${KEY}}"])


@dataclass
class Settings:
    model: str
    api_key: str


class Client:
    def __init__(self, api_key):
        self.api_key = api_key


def test_objects_given_in_python_keep_their_secrets():
    objects = {"reward": partial(judge, api_key=f"1{KEY}"), "a": Settings("m", f"2{KEY}"), "b": Client(f"3{KEY}")}
    config = config_with(**objects)
    assert config.env.model_extra == objects
    assert KEY not in dump_config(config)
    assert str(RunError(f"1{KEY} 2{KEY} 3{KEY}")) == "<secret-left-out> <secret-left-out> <secret-left-out>"


def look_up() -> str:
    """Fail as an HTTP client does."""
    raise ConnectionError(f"403 for url https://host/?key={KEY}")


def test_a_tools_error_does_not_show_the_model_a_secret():
    config_with(search_key=KEY)
    (episode,) = play_chat([call("look_up") + END, "5" + END], {"tools": look_up})
    assert episode.turns[0].calls[0].result == "Error: ConnectionError: 403 for url https://host/?key=<secret-left-out>"


@pytest.mark.parametrize("is_a_variable", [slow_case(False), exhaustive_case(True)])
def test_no_command_writes_or_prints_it(is_a_variable, make_config, monkeypatch, capsys):
    def given(key):
        monkeypatch.setenv("JUDGE", key)
        return "env.reward.judge.kwargs.api_key=" + ("${JUDGE}" if is_a_variable else key)

    judge.keys.clear()
    Path("given.yaml").write_text(dump_config(make_config(env=judged(None), log={"tensorboard": True})))
    assert main(["train", "given.yaml", given(f"old{KEY}")]) == 0
    assert main(["train", "run/config.yaml", "--resume", "train.steps=3", given(f"new{KEY}")]) == 0
    assert judge.keys == [f"old{KEY}"] * 6 + [f"new{KEY}"] * 3
    assert main(["eval", "run/config.yaml", "model.name=run/model", given(KEY)]) == 0
    assert main(["plan", "run/config.yaml", "--json", given(KEY)]) == 0

    monkeypatch.delenv("JUDGE")
    assert main(["show", "run"]) == main(["report", "run"]) == main(["export", "run", "exported"]) == 0
    assert main(["diagnose", "run", "--model=run/checkpoints/step_000003"]) == 0
    assert main(["train", "run/config.yaml", "--resume"]) == 2
    printed = "".join(capsys.readouterr())
    assert "Incorrect API key provided: <secret-left-out>" in printed and "api_key changes" not in printed
    assert ("JUDGE, which is not set" if is_a_variable else "secret in env.reward.judge.kwargs.api_key") in printed
    assert KEY not in printed and not files_holding(KEY)


@pytest.mark.slow
def test_the_key_in_an_earlier_releases_run_is_not_shown_and_goes_when_it_resumes(monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/release/1fbdb0a/kinds", "kinds"))
    file = Path("chat/rollouts/train_000002.jsonl")
    file.write_text(file.read_text().replace('"error": null', f'"error": "Incorrect key: {STORED_KEY}"'))
    assert main(["show", "chat"]) == main(["report", "chat", "screened"]) == 0
    assert "Incorrect key: <secret-left-out>" in capsys.readouterr().out
    assert "env.reward.judge.kwargs.api_key" in (page := Path("report.html").read_text()) and STORED_KEY not in page
    assert main(["train", "chat.yaml", "--resume", "train.steps=3", "env.reward.judge.kwargs.api_key=other"]) == 0
    assert STORED_KEY not in "".join(capsys.readouterr())
    assert sorted(files_holding(STORED_KEY, "chat")) == ["chat/eval/001/config.yaml", str(file)]


def knows_the_key(completions, api_key, **_):
    return [float(api_key == f"a$$b{KEY}")] * len(completions)


@pytest.mark.exhaustive
def test_every_rank_gets_the_real_value(make_config):
    config = make_config(env={"reward": "tests.test_secrets:knows_the_key"}, train={"steps": 1})
    output = run(config, "--nproc=2", f"env.reward.kwargs.api_key=a$$b{KEY}", launcher=PYTHON)
    assert read_lines("run/metrics.jsonl")[0]["train/rewards/knows_the_key"] == 1
    assert KEY not in output and not files_holding(KEY)


def test_an_error_that_reaches_a_python_caller_does_not_quote_it(make_config):
    def refuse(api_key):
        raise ValueError(f"bad key {api_key}")

    reward = {"factory": refuse, "kwargs": {"api_key": KEY}}
    with pytest.raises(UserError, match="failed with ValueError: bad key <secret-left-out>"):
        fastragen.train(make_config(), overrides={"env.reward": reward})
