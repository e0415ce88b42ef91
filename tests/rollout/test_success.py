"""One definition of success, and what an episode earns when nothing could judge it."""

import errno
import json
import socket
import urllib.request

import httpx
import openai
import pytest

import fastragen
from fastragen.envs.frozen_lake import FrozenLake
from fastragen.episode import Episode, Turn
from fastragen.errors import RunError
from fastragen.evaluation import describe
from fastragen.rollout.runtime.failures import failure_of, failure_of_a_program
from fastragen.rollout.summary import check_that_agents_finish, summarize
from tests.support.agents import QUESTION, Responder, client_of, play_agent
from tests.support.chat import END, EachItsOwn, add, call, play_chat
from tests.support.helpers import read_lines, write_rows
from tests.support.jobs import run

RIGHT, WRONG, LOOPING = [f"5{END}"], [f"6{END}"], [call("add", '{"a": 4}') + END]


@pytest.fixture
def dataset(tmp_path):
    rows = [{"prompt": f"Q{number}", "answer": "5"} for number in range(10)]
    return {"name": "dataset", "data": write_rows(tmp_path, rows)}


def signed(answer, row):
    return 1 if answer == "5" else -1


class Signed:
    def reset(self, *, seed, options):
        return "2 + 3?", {}

    def step(self, action):
        if not action:
            return "Well?", 0, False, False, {"success": False}
        return ("", 1, True, False, {"success": True}) if action == "5" else ("", -1, True, False, {})


def outcomes(episodes):
    return [(episode.total_reward, episode.success, episode.forfeit) for episode in episodes]


def test_no_answer_earns_no_more_than_a_wrong_one(dataset):
    tagged = [[f"</think><answer>{number}</answer>"] for number in (5, 6)]
    for env in (dataset | {"reward": signed}, {"name": Signed}):
        episodes = play_chat(EachItsOwn(*tagged, [f"hm{END}"], [f"hm{END}"]), env, groups=(0, 0, 0, 1))
        assert outcomes(episodes) == [
            (1, True, None),
            (-1, False, None),
            (-1, False, "no_answer"),
            (-0.5, False, "no_answer"),  # alone in its group, it keeps its penalties
        ]
        assert summarize(episodes, "val")["val/unanswered_episodes"] == 2


@pytest.mark.parametrize(
    "giving_up", [LOOPING, [f"<think>on and on{END}"], [END]], ids=["loops", "never stops thinking", "says nothing"]
)
def test_giving_up_in_the_chat_format_never_pays(giving_up):
    env = {"name": Signed, "tools": add, "reward": lambda completions: [0.25] * len(completions)}
    episodes = play_chat(EachItsOwn(WRONG, giving_up, RIGHT, giving_up), env, groups=(0, 0, 1, 1), max_turns=2)
    assert [episode.total_reward for episode in episodes] == [-0.75, -0.75, 1.25, 0]


def test_a_function_that_reads_the_whole_reply_needs_no_tags_but_a_loop_still_forfeits(dataset):
    env = dataset | {"reward": lambda solution_str: -1 if "6" in solution_str else 0.5}
    untagged = play_chat(EachItsOwn(WRONG, [f"hm{END}"]), env, groups=(0, 0), max_turns=1, invalid_penalty=0)
    assert outcomes(untagged) == [(-1, False, None), (0.5, False, None)]
    looped = play_chat(EachItsOwn(WRONG, LOOPING), env | {"tools": add}, groups=(0, 0), max_turns=1)
    assert outcomes(looped) == [(-1, False, None), (-1, False, "no_answer")]


def test_no_answer_is_a_forfeit_also_if_only_a_later_function_takes_it(dataset):
    env = dataset | {"reward": {"length": lambda solution_str: 0, "right": signed}}
    episodes = play_chat(EachItsOwn(["</think><answer>6</answer>"], [f"hm{END}"]), env, groups=(0, 0))
    assert outcomes(episodes) == [(-1, False, None), (-1, False, "no_answer")]


class OwnLake(FrozenLake):
    pass


@pytest.mark.parametrize("name", ["frozen_lake", OwnLake])
def test_the_papers_tasks_keep_their_rewards_and_decide_success(name):
    (episode,) = play_chat([f"hm{END}"], {"name": name, "reward": lambda solution_str: 1}, max_turns=2)
    assert outcomes([episode]) == [(0.8, False, None)]


class Stripping(Signed):
    def step(self, action):
        return super().step(action.strip())


def info_for(action):
    return {"success": True} if action == "5" else {}


class Delegating:
    reset = Signed.reset

    def step(self, action):
        return "", 0, True, False, self._info(action)

    def _info(self, action):
        return info_for(action)


@pytest.mark.parametrize("name", [Signed, Stripping, Delegating])
def test_a_class_that_reports_only_its_wins_still_decides(name):
    env = {"name": name, "reward": lambda answer, row: 1}
    assert [e.success for e in play_chat(EachItsOwn(RIGHT, WRONG), env, groups=(0, 0), format="chat")] == [True, False]


def only(text, value):
    return lambda completions: [value if completion == text else None for completion in completions]


@pytest.mark.parametrize(
    ("rewards", "successes", "unjudged"),
    [
        ({"a": only("5", 0), "style": lambda answer, row: 1}, [False, False], 1),
        ({"a": lambda answer, row: None, "style": lambda answer, row: 1}, [False, False], 2),
        ({"style": lambda answer, row: 1, "a": {"function": signed, "success": True}}, [True, False], 0),
        ({"style": {"function": lambda answer, row: 1, "success": False}, "a": signed}, [True, False], 0),
        ({n: {"function": only(n, 1), "success": True} for n in "56"}, [True, True], 0),
        (
            {"a": {"function": signed, "success": True}, "b": {"function": only("5", 0), "success": True}},
            [False] * 2,
            0,
        ),
        ({"a": lambda answer: answer == "5"}, [True, False], 0),
        ({"a": lambda answer, row, solution_str: answer == solution_str == row["answer"]}, [True, False], 0),
        ({"a": lambda answer, row: sum([0.1] * 10)}, [True, True], 0),
    ],
)
def test_which_functions_decide_success(dataset, rewards, successes, unjudged, caplog):
    episodes = play_chat(EachItsOwn(RIGHT, WRONG), dataset | {"reward": rewards}, groups=(0, 0), format="chat")
    assert [(episode.usable, episode.success) for episode in episodes] == [(True, own) for own in successes]
    assert summarize(episodes, "val")["val/unjudged_episodes"] == unjudged
    assert ("unjudged_episodes" in caplog.text) == bool(unjudged)


def test_success_is_of_every_episode_that_was_attempted():
    env = {"name": Signed, "reward": lambda answer, row: 1 / (answer == "5")}
    episodes = play_chat(EachItsOwn(RIGHT, RIGHT, WRONG), env, groups=(0, 1, 2), format="chat")
    episodes += play_chat(RIGHT, {"name": Signed, "reward": lambda answer, row: 1 / 0}, format="chat")
    episodes += play_chat(RIGHT, {"name": Signed}, context=5, format="chat")
    metrics = summarize(episodes, "val")
    assert (metrics["val/success"], metrics["val/episodes"], metrics["val/failed_episodes"]) == (0.4, 2, 2)


def brittle(row, endpoint):
    """Raises on 47 seeds in 100, as on bad JSON."""
    client_of(endpoint).chat.completions.create(model=endpoint.model, messages=QUESTION)
    return json.loads("{" if row["seed"] % 100 < 47 else "1")


def parsing(row, endpoint):
    """Raises on a reply of odd length, and otherwise gives ±1."""
    text = (
        client_of(endpoint).chat.completions.create(model=endpoint.model, messages=QUESTION).choices[0].message.content
    )
    if len(text) % 2:
        raise ValueError("bad JSON")
    return 1 if len(text) % 4 else -1


def test_a_failed_agent_gets_its_groups_lowest_return():
    replies = iter(["ab", "abcd", "a", "ab", "a"])
    episodes = play_agent(parsing, Responder(lambda _: next(replies) + END), groups=(0, 0, 0, 1, 1), max_active=1)
    assert [episode.total_reward for episode in episodes] == [1, -1, -1, 1, 0]
    metrics = summarize(episodes, "train")
    assert (metrics["train/success"], metrics["train/failed_agents"], metrics["train/failed_episodes"]) == (0.4, 2, 0)


@pytest.mark.slow
def test_eval_and_training_both_count_the_agents_failures(make_config):
    config = make_config(
        env={"name": "agent", "run": brittle}, rollout={"think_budget": None}, eval={"every": 1, "episodes": 100}
    )
    summary = fastragen.evaluate(config)
    assert (summary["success"], summary["val/success"], summary["tasks"]) == (0.53, 0.53, 100)
    assert "success  53.0%" in describe(summary) and "47 episodes because the agent failed" in describe(summary)
    assert fastragen.train(config, overrides={"train.steps": 1}).metrics[0]["val/success"] == 0.53


@pytest.mark.slow
def test_failures_are_trained_on_also_in_a_group_that_two_ranks_play(make_config, tmp_path):
    env = {"name": "agent", "run": "tests.rollout.test_success:parsing"}
    run(make_config(env=env, rollout={"think_budget": None, "prompts": 1, "group_size": 16}), ranks=2)
    episodes = read_lines(tmp_path / "run/rollouts/train_000001.jsonl")
    failed = [episode for episode in episodes if len(episode["turns"][0]["content"]) % 2]
    assert {episode["engine"] for episode in failed} == {0, 1}
    assert {(e["return"], e["kept"], e["success"], e["forfeit"]) for e in failed} == {(-1, True, False, "agent_failed")}


@pytest.mark.slow
def test_an_agent_that_never_finishes_stops_the_run(make_config):
    def broken(row, endpoint):
        return brittle({"seed": 0}, endpoint)

    config = make_config(env={"name": "agent", "run": broken}, rollout={"think_budget": None})
    for command in (fastragen.evaluate, fastragen.train):
        with pytest.raises(RunError, match=r"(?s)never finished.*Traceback.*JSONDecodeError"):
            command(config)


def test_an_agent_that_has_finished_before_may_fail_a_whole_batch():
    def played(task, forfeit):
        turn = Turn(1, 1, 2, "", "")
        return Episode(0, 0, [1, 2], [1], [0.0], [turn], forfeit=forfeit, task=task, notes={"agent_error": "KeyError"})

    batch = [played("a", "agent_failed"), played("b", None)]
    check_that_agents_finish(batch, [summarize([played("a", None)], "val")])
    check_that_agents_finish([played("", "no_answer")])
    with pytest.raises(RunError, match="The agent of a has never finished"):
        check_that_agents_finish(batch, [summarize(batch, "train")])


def by_openai(url):
    openai.OpenAI(base_url=url, api_key="none", max_retries=0).chat.completions.create(model="m", messages=QUESTION)


def by_httpx(url):
    httpx.post(url, json={}).raise_for_status()


def by_urllib(url):
    urllib.request.urlopen(url, b"{}")


@pytest.mark.parametrize("ask", [by_openai, by_httpx, by_urllib])
def test_whose_fault_a_status_is(serve, ask):
    found = {}
    server = serve(lambda *_: (status, {}))
    for status in (400, 404, 401, 429, 500, 503):
        with pytest.raises(Exception, match=str(status)) as raised:
            ask(server.url)
        failure = failure_of(ExceptionGroup("as from a TaskGroup", [raised.value]))
        assert failure_of_a_program(failure_of(raised.value).cause, 1).is_of_a_server == (status not in (400, 404))
        found[status] = failure.is_of_a_server, failure.was_refused
    own, servers, busy = (False, False), (True, False), (True, True)
    assert found == {400: own, 404: own, 401: servers, 429: busy, 500: servers, 503: busy}


@pytest.mark.parametrize(
    ("error", "is_of_a_server"),
    [
        (OSError(errno.ENAMETOOLONG, "File name too long"), False),
        (OSError("cannot identify image file"), False),
        (httpx.UnsupportedProtocol("Request URL is missing a protocol"), False),
        (KeyError("503"), False),
        (AssertionError(512), False),
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution"), True),
        (httpx.ReadTimeout("timed out"), True),
    ],
)
def test_an_error_that_a_reply_can_cause_is_not_a_servers(error, is_of_a_server):
    error.add_note("During task with name 'model'")
    failure = failure_of(error)
    assert failure.is_of_a_server == is_of_a_server and type(error).__name__ in failure.cause.splitlines()[-1]
    assert is_of_a_server or not failure_of_a_program(failure.cause, 1).is_of_a_server


@pytest.mark.parametrize("refusals", [2, 9])
def test_a_busy_judge_is_asked_again(serve, dataset, monkeypatch, refusals):
    monkeypatch.setattr("fastragen.rollout.scoring._PAUSES", (0, 0, 0))
    monkeypatch.setattr("fastragen.rollout.batch.PAUSE", 0)
    statuses = [200] + [429] * refusals
    server = serve(lambda *_: (statuses.pop(), {}))

    def judge(answer, row):
        return answer == "6" or by_openai(server.url) or 1

    engine = EachItsOwn(RIGHT, WRONG, WRONG)
    episodes = play_chat(engine, dataset | {"reward": judge}, groups=(0, 0, 0), format="chat")
    assert [(episode.error, episode.total_reward) for episode in episodes] == [(None, 1)] * 3
    assert len(engine.engines[0].requests) == 1 + refusals // 4
