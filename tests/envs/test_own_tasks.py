"""The ways to bring a task, and the two tools for trying one."""

import io
import re
import sys
import threading
from functools import partial

import gymnasium
import pytest
from gymnasium.spaces import Text

from fastragen import check_env
from fastragen.cli.program import main
from fastragen.config.schema import EnvConfig
from fastragen.envs.adapters.http import Remote
from fastragen.envs.adapters.reasoning_gym import ReasoningGym
from fastragen.envs.task.registry import BUILT_IN, load_task
from fastragen.errors import UserError
from tests.support.chat import END, play_chat, returns_for
from tests.support.faulty_tasks import Fragile, Global, Hashing, OldStyle, Unseeded
from tests.support.helpers import ROOT, read_lines, start, write_rows
from tests.support.scripted import CHAT, GOOD, Adder, ScriptedEngine, play
from tests.support.servers import hosting
from tests.support.training import train

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/own-tasks.md").read_text(), re.S)
ROWS = [{"Prompt": f"Say {n}.", "answer": str(n)} for n in range(10)]


def load(name, **options):
    return load_task(EnvConfig(name=name, **options))


def example(folder, name, marker):
    (folder / name).write_text(next(code for code in EXAMPLES if marker in code))
    return folder / name


def test_an_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fastragen.envs]\nadder = tests.support.scripted:Adder\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(load("adder").make(), Adder)
    with pytest.raises(UserError, match="Did you mean 'adder'"):
        load("ader")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_data_file_and_a_reward_function_train(kind, tmp_path, make_config):
    (tmp_path / "r.py").write_text(f"{kind} reward(answer, row):\n    return len(answer) + int(row.pop('answer'))")
    options = {"data": write_rows(tmp_path, ROWS), "reward": f"{tmp_path}/r.py:reward"}
    assert load("dataset", **options).rewards[0].is_async == (kind != "def")
    train(make_config(env={"name": "dataset"} | options, train={"steps": 1}))
    turns = [episode["turns"][-1] for episode in read_lines(tmp_path / "run/rollouts/train_000001.jsonl")]
    assert (answered := [turn for turn in turns if turn["actions"]])
    assert all(turn["rewards"] == [len(turn["actions"][0]) + int(turn["observation"][-2])] for turn in answered)


def test_the_documented_reward_function_and_bad_ones(tmp_path):
    data, file = write_rows(tmp_path, ROWS), example(tmp_path, "r.py", "def reward(")
    file.write_text(file.read_text() + "\ndef one(text): ...\ndef silent(answer, row): ...")
    env = {"name": "dataset", "data": data, "reward": f"{file}:reward"}
    question = start(load(**env).make()).problem.question
    assert returns_for([question[4], "x"], env) == [1, 0]
    with pytest.raises(UserError, match="two arguments"):
        load("dataset", data=data, reward=f"{file}:one")
    with pytest.raises(UserError, match="Did you mean 'reward'"):
        load("dataset", data=data, reward=f"{file}:rewards")
    assert "returned None" in play_chat([f"1{END}"], env | {"reward": f"{file}:silent"}, format="chat")[0].error


def test_the_documented_reward_function_on_a_spreadsheet(tmp_path):
    (tmp_path / "a.csv").write_text("Question;Answer\nOne?;1 \nAnd one?;1 \n")
    reward = f"{example(tmp_path, 'r.py', 'def reward(')}:reward"
    env = {"name": "dataset", "data": str(tmp_path / "a.csv"), "reward": reward}
    assert [play_chat([f"</think><answer>{answer}</answer>"], env)[0].total_reward for answer in "12"] == [1, 0]


class Parrot(gymnasium.Env):
    observation_space = action_space = Text(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.word = str(self.np_random.integers(1000))
        return self.word, {"instruction": "Repeat."}

    def step(self, action):
        return "", float(action == self.word), True, False, {}


gymnasium.register("Parrot-v0", Parrot)


def test_gymnasium_with_text():
    env = load("gymnasium", id="Parrot-v0").make()
    word, info = env.reset(seed=3, options={"split": "val"})
    assert (info, env.step(word)[1:]) == ({"instruction": "Repeat."}, (1, True, False, {"success": True}))
    with pytest.raises(UserError, match="no Text observations"):
        load("gymnasium", id="CartPole-v1")


def test_gymnasium_with_a_rendering_and_named_actions():
    names = ["left", "down", "right", "up"]
    env = load("gymnasium", id="FrozenLake-v1", options={"is_slippery": False}, actions=names).make()
    observation, info = env.reset(seed=0, options={"split": "train"})
    assert ("\x1b" in observation, "[S]FFF" in observation, "left, down" in info["instruction"]) == (False, True, True)
    assert env.step("jump")[4] == {"invalid": True}
    assert [env.step(move) for move in ("Down", "down", "right", "down", "right", "right")][-1][4]["success"]
    with pytest.raises(UserError, match="4 different names"):
        load("gymnasium", id="FrozenLake-v1", actions=names[:3])


@pytest.mark.parametrize(
    "name",
    [
        "leg_counting",
        "countdown",
        "n_queens",
        "polynomial_multiplication",
        "string_insertion",
        "gsm_symbolic",
        "word_ladder",
    ],
)
def test_reasoning_gym(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a scorer would take the digits in its path for an answer
    env = ReasoningGym(name)
    for seed in range(3):
        assert start(env, seed).step(env.entry["answer"])[1::3] == (1, {"success": True})
    assert env.step("open('ran', 'w', 90909)")[1] == env.step("9**9**9")[1] <= 0.01  # some scorers' least
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "junk"), [("prime_factorization", "no idea"), ("game_of_life_halting", "1"), ("complex_arithmetic", "nan")]
)
def test_reasoning_gym_gives_junk_nothing(name, junk):
    env = start(ReasoningGym(name))
    assert [env.step(answer)[1] for answer in (junk, env.entry["answer"])] == [0, 1]


def test_reasoning_gym_keeps_a_small_task_space_apart():
    env = ReasoningGym("chain_sum", {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1})
    train, val = ({start(env, seed, split).entry["question"] for seed in range(100)} for split in ("train", "val"))
    assert not train & val


@pytest.mark.parametrize(
    ("task", "package"), [("search", "bm25s"), ("webshop", "rapidfuzz"), ("reasoning_gym", "reasoning_gym.factory")]
)
def test_a_missing_extra_gives_the_install_command(task, package, tmp_path, monkeypatch):
    for module in ("fastragen.envs.keyword_search", BUILT_IN[task].partition(":")[0]):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    rows = [{"question": question, "answer": "1", "context": [["a", ["b"]]]} for question in "ab"]
    with pytest.raises(UserError, match=f"pip install .*{package[:5]}"):
        load(task, data=write_rows(tmp_path, rows))


def test_a_task_behind_http_plays_as_it_does_locally(serve, monkeypatch):
    monkeypatch.setenv("TASK_TOKEN", "key")
    server = serve(
        hosting(Adder, [("/reset", lambda: None), ("/reset", lambda: (500, b"")), ("/step", lambda: (503, b""))])
    )
    task = load("http", url=server.url, token_variable="TASK_TOKEN")
    assert play(ScriptedEngine(GOOD), task.make, 3, blocking=task.blocking) == play(ScriptedEngine(GOOD), Adder, 3)
    assert [path for path, _, _ in server.requests].count("/close") == 3
    assert {token for _, _, token in server.requests} == {"Bearer key"}


@pytest.mark.parametrize(
    ("fault", "cause", "attempts"),
    [
        (lambda: threading.Event().wait(2) or None, "timed out", 1),  # the action may have been carried out
        (lambda: None, "did not answer", 1),
        (lambda: (500, b"oops"), "status 500: 'oops'", 1),
        (lambda: (503, b""), "status 503", 3),
        (lambda: (200, b"<html>"), "must answer with JSON", 1),
        (lambda: (200, {"observation": ""}), "must be an object with", 1),
        (lambda: (200, b'{"observation": "", "reward": NaN, "terminated": true}'), "finite number", 1),
        (lambda: (200, b" " * (2**24 + 1)), "limit of 16 MiB", 1),
    ],
)
def test_a_failing_server_costs_the_episode_after_bounded_retries(fault, cause, attempts, serve):
    server = serve(hosting(Adder, [("/step", fault)] * 9))
    (episode,) = play(ScriptedEngine(GOOD), partial(Remote, server.url, 1, retries=2), blocking=True, outage_wait=0)
    assert cause in episode.error
    assert [path for path, _, _ in server.requests] == ["/reset", *["/step"] * attempts, "/close"]


@pytest.mark.parametrize(("answer", "notices"), [((200, b"OK"), 0), ((404, b"<html>"), 0), ((500, b"oops"), 1)])
def test_finished_episodes_count_however_the_server_answers_their_closing(answer, notices, serve, caplog):
    server = serve(hosting(Adder, [("/close", lambda: answer)] * 2))
    episodes = play(ScriptedEngine(GOOD), partial(Remote, server.url, retries=0), 2, blocking=True)
    assert episodes == play(ScriptedEngine(GOOD), Adder, 2)
    assert caplog.text.count("failed to close") == notices


def test_check_env_passes_the_built_in_and_the_documented_tasks(tmp_path, caplog):
    for name in ("sokoban", "countdown"):
        check_env(name, actions=["up", "left"])
    assert not caplog.text
    check_env(f"{example(tmp_path, 'guess.py', 'class Guess')}:Guess", ["3"], {"limit": 5})
    assert 'ignores options["split"]' in caplog.text


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Unseeded, "does not fix the episode"),
        (Global(), "global random state"),
        (Hashing, "Another process"),
        (Fragile, r"step\('up'\), with seed \d+, failed with ValueError"),
        (OldStyle, r"must return \(observation, reward, terminated"),
    ],
)
def test_check_env_reports(task, message):
    with pytest.raises(ValueError, match=message):
        check_env(task)


def test_play_shows_the_prompts_and_rewards_that_a_model_gets(tiny_model, monkeypatch, capsys):
    (episode,) = play(ScriptedEngine("</think><answer>1 || x</answer>", "hm</think><answer>0</answer>"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("1 || x\nhm</think><answer>0</answer>\n"))
    assert main(["play", "sokoban", f"model.name={tiny_model}", "env={name: 'tests.support.scripted:Adder'}"]) == 0
    shown, (first, second) = capsys.readouterr().out, episode.turns
    for prompt in (episode.tokens[: first.start], episode.tokens[first.end : second.start]):
        assert f"tokens\n{CHAT.decode(prompt)}\n> " in shown
    assert re.findall(r"── (re.*?)(?: \(|\n)", shown) == ["reward 1, 0, -0.1", "reward 0", "return 0.9, success"]


@pytest.mark.parametrize(
    ("typed", "reward"),
    [
        ("3", "3"),
        ("<answer>3</answer>", "-0.1"),
        ("so</think>3", "-0.1"),
        ("so</think><answer>3", "-0.1"),
        ("say <answer>1</answer></think><answer>3</answer><answer>4</answer>", "3"),
    ],
)
def test_play_says_when_it_adds_tags_and_otherwise_scores_as_training_does(
    typed, reward, tiny_model, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{typed}\n"))
    settings = f"model.name={tiny_model}", "env.name=tests.support.scripted:Adder", "rollout.max_turns=1"
    assert main(["play", "sokoban", *settings]) == 0
    shown = capsys.readouterr().out
    assert f"── return {reward}," in shown
    assert ("── sent as </think><answer>3</answer>" in shown) == (typed == "3")


def test_play_warns_only_of_a_reply_that_would_be_cut_off(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n1 2 3 4 5 6\n"))
    assert main(["play", "quickstart", f"model.name={tiny_model}"]) == 0
    assert ["cut off" in turn for turn in capsys.readouterr().out.split("── turn")[1:]] == [False, True]
