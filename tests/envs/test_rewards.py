"""Reward functions in each form, and data as TRL and verl store it."""

import asyncio
import json
from functools import wraps

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastragen import check_env
from fastragen.config.schema import EnvConfig
from fastragen.envs.task.registry import load_task
from fastragen.errors import UserError
from fastragen.rollout.summary import summarize
from tests.support.chat import END, TOKENIZER, Asking, EachItsOwn, add, call, is_five, play_chat
from tests.support.helpers import write_rows
from tests.support.scripted import GOOD, Adder


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def rows(tmp_path):
    def write(make_row):
        return {"name": "dataset", "data": write_rows(tmp_path, [make_row(number) for number in range(10)])}

    return write


@pytest.fixture
def chats(rows):
    return rows(
        lambda n: {"question": "left over", "prompt": user(f"Q{n}"), "solution": "5"} | ({"rare": 1} if n else {})
    )


def verl_row(number):
    return {
        "data_source": "sums",
        "prompt": [{"role": "system", "content": "Add."}, *user(f"Q{number}")],
        "reward_model": {"style": "rule", "ground_truth": "5"},
        "extra_info": {"index": number},
    }


def test_trls_form_gets_a_whole_group_and_every_column(chats):
    seen = []

    def rank(completions, solution, log_metric, log_extra, **others):
        seen.append({"completions": completions, "solution": solution} | others)
        lengths = [len(completion[0]["content"]) for completion in completions]
        log_metric("longest", max(lengths))
        log_extra("length", lengths)
        return [sorted(lengths).index(length) for length in lengths]

    replies = ["<think>a</think>5", "5", "five"]
    engine = EachItsOwn(*([reply + END] for reply in [*replies, "x"]))
    episodes = play_chat(engine, chats | {"reward": rank}, groups=(0, 0, 0, 1))
    assert [episode.total_reward for episode in episodes] == [2, 0, 1, 0]
    assert (episodes[2].metrics, episodes[2].notes) == ({"longest": 17}, {"length": "4"})
    first = seen[0]
    assert first["completions"] == [[{"role": "assistant", "content": reply}] for reply in replies]
    assert first["completion_ids"] == [TOKENIZER.encode(reply + END) for reply in replies]
    assert first["prompts"] == [episodes[0].messages] * 3 and episodes[0].messages[0]["content"].startswith("Q")
    assert (first["solution"], first["question"], len(first["rare"])) == (["5"] * 3, ["left over"] * 3, 3)
    assert "prompt" not in first and first["trainer_state"].global_step == 0


def test_trls_form_gets_calls_and_results_as_messages_and_plain_prompts_as_text(chats, rows):
    seen = []

    def keep(prompts, completions):
        seen.append((prompts[0], completions[0]))
        return [0]

    play_chat(["<think>so</think>" + call("add", '{"a": 4}') + END, f"5{END}"], chats | {"reward": keep, "tools": add})
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 4}}}
    assert seen.pop()[1] == [
        {"role": "assistant", "content": "", "reasoning_content": "so", "tool_calls": [made]},
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "assistant", "content": "5"},
    ]
    (episode,) = play_chat([f"5{END}"], rows(lambda n: {"prompt": f"Q{n} "}) | {"reward": keep}, format="chat")
    assert seen.pop() == (episode.turns[0].observation + " ", "5")


def test_a_completion_has_the_tag_that_the_prompt_supplied_and_never_ends_in_a_result(chats, rows):
    seen = []

    def keep(completions):
        seen.append(completions[0])
        return [0]

    (episode,) = play_chat([call("add", '{"a": 4}') + END], chats | {"reward": keep, "tools": add}, max_turns=2)
    assert [message["role"] for message in seen.pop()] == ["assistant", "tool", "assistant"]
    assert [(turn.calls[0].result, turn.calls[0].failure) for turn in episode.turns] == [("5", None), ("", "not_run")]
    play_chat(["hm</think><answer>5</answer>"], rows(lambda n: {"prompt": f"Q{n}"}) | {"reward": keep})
    assert seen.pop() == "<think>hm</think><answer>5</answer>"


def test_a_class_that_takes_any_option_or_has_a_row_of_its_own(caplog):
    class Grid(Asking):
        row = 3

    class Open(Asking):
        def __init__(self, **options):
            super().__init__()

    (episode,) = play_chat([f"5{END}"], {"name": Grid, "reward": lambda completions, **_: [2]}, format="chat")
    assert (episode.total_reward, caplog.text) == (3, "")
    assert not load_task(EnvConfig(name=Open, reward="dense")).rewards
    with pytest.raises(UserError, match=r"env.reward could be meant for the trainer, or for Open"):
        load_task(EnvConfig(name=Open, reward={"right": "tests.support.chat:is_five"}))


def test_verls_parquet_and_its_form(tmp_path):
    pq.write_table(pa.Table.from_pylist(list(map(verl_row, range(10)))), tmp_path / "train.parquet")
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
        seen.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": 0.5 * scale, "acc": True, "pred": "five"}

    reward = {"function": compute_score, "kwargs": {"scale": -1}}
    env = {"name": "dataset", "data": str(tmp_path / "train.parquet"), "reward": reward}
    (episode,) = play_chat([f"<think>hm</think>5{END}"], env)
    index = int(episode.turns[0].observation[1:])
    extra_info = {"index": index, "num_turns": 2, "rollout_reward_scores": {}}
    assert seen == [("sums", "<think>hm</think>5", "5", extra_info)]
    assert episode.messages == verl_row(index)["prompt"]
    assert (episode.total_reward, episode.success) == (-0.5, True)
    assert (episode.metrics, episode.notes) == ({"acc": 1}, {"pred": "five"})


@pytest.mark.parametrize(("reply", "reward"), [("She makes 9 * 2 = 18.\n#### {}", 1), ("#### {}1", 0)])
def test_math_reads_verls_gsm8k(data, reply, reward):
    env = {"name": "math", "data": str(data / "verl/gsm8k_test.parquet")}
    task = load_task(EnvConfig(**env))
    game = task.make()
    messages, info = game.reset(seed=0, options={"split": "train"})
    assert (messages, info, sum(task.counts.values())) == (game.row["prompt"], {}, 1319)
    (episode,) = play_chat([reply.format(game.row["reward_model"]["ground_truth"]) + END], env, max_turns=1)
    assert (episode.format, episode.total_reward) == ("chat", reward)


def test_several_rewards_are_weighted_and_logged_and_the_first_decides_success(rows):
    async def brief(completions, **_):
        await asyncio.sleep(0)
        return [None if completion[0]["content"] == "6" else 1 for completion in completions]

    async def by_verl(solution_str, ground_truth):
        return len(solution_str)

    def make_constant(value):
        return lambda answer, row: value

    reward = {
        "right": "tests.support.chat:is_five",
        "brief": {"function": brief, "weight": 0.25},
        "long": {"function": by_verl, "weight": -2},
        "bonus": {"factory": make_constant, "kwargs": {"value": 10}},
    }
    episodes = play_chat(EachItsOwn([f"5{END}"], [f"6{END}"]), rows(verl_row) | {"reward": reward}, groups=(0, 0))
    assert [(episode.total_reward, episode.success) for episode in episodes] == [(9.25, True), (8, False)]
    logged = {key: value for key, value in summarize(episodes, "val").items() if "/rewards/" in key}
    assert logged == {"val/rewards/right": 0.5, "val/rewards/brief": 1, "val/rewards/long": 1, "val/rewards/bonus": 10}


def passing_on_args(function):
    return wraps(function)(lambda *args: function(*args))


def passing_on_keywords(function):
    return wraps(function)(lambda **kwargs: function(**kwargs))


@pytest.mark.parametrize(
    "function",
    [
        lambda prediction, ground_truth: prediction == ground_truth,
        lambda predict_str, ground_truth, use_boxed=True: predict_str == ground_truth and use_boxed,
        lambda ground_truth, answer: answer == ground_truth,
        lambda row, answer: answer == row["Answer"],
        lambda text, row, /: text == row["answer"],
        lambda *, answer, row: {"score": answer == row["answer"]},
        lambda answer, _: answer == "5",
        lambda answer, **kwargs: answer == kwargs["ground_truth"] == kwargs["row"]["answer"],
        lambda data_source, **kwargs: kwargs["ground_truth"] in kwargs["solution_str"],
        lambda **kwargs: [truth in text for text, truth in zip(kwargs["completions"], kwargs["answer"], strict=True)],
        passing_on_args(lambda answer, row: answer == row["answer"]),
        passing_on_keywords(lambda solution_str, ground_truth: ground_truth in solution_str),
    ],
)
def test_a_function_gets_what_its_arguments_name(rows, function):
    env = rows(lambda n: {"prompt": f"Q{n}", "answer": "5"}) | {"reward": function}
    episodes = play_chat(EachItsOwn([f"5{END}"], [f"6{END}"]), env, groups=(0, 0), format="chat")
    assert [(e.error, e.total_reward, e.success) for e in episodes] == [(None, 1, True), (None, 0, False)]


FIGURES = {"metrics": {"acc": 0, "words": 7, "verdict": "terse"}}


def judging_a_group(completions, log_metric):
    log_metric("words", 7)
    return [{"score": 1, "verdict": "terse", "metrics": {"acc": 0}} for _ in completions]


@pytest.mark.parametrize(
    "reward",
    [
        {"r": lambda answer, row: {"score": 1} | FIGURES},
        {"r": judging_a_group},
        {"r": is_five, "watching": lambda answer, row: FIGURES},
    ],
)
def test_a_functions_metrics_are_logged_and_decide_nothing(rows, reward):
    env = rows(lambda n: {"prompt": f"Q{n}"}) | {"reward": reward}
    (episode,) = play_chat([f"5{END}"], env, format="chat")
    assert (episode.error, episode.total_reward, episode.rewards, episode.success) == (None, 1, {"r": 1}, True)
    assert (episode.metrics, episode.notes) == ({"acc": 0, "words": 7}, {"verdict": "terse"})


def test_a_ground_truth_is_needed_only_by_a_function_that_takes_one(rows):
    env = rows(lambda n: {"prompt": user(f"Q{n}")})
    (episode,) = play_chat([f"55{END}"], env | {"reward": lambda solution_str: -len(solution_str)})
    assert episode.total_reward == -2
    with pytest.raises(UserError, match=r"needs a column 'reward_model\.ground_truth'"):
        load_task(EnvConfig(**env, reward=lambda prediction, ground_truth: 0))


def test_a_reward_adds_to_those_of_a_task_which_still_decides_success():
    def generous(environments):
        return [100 + environment.seed for environment in environments]

    (episode,) = play_chat([GOOD, f"none{END}"], {"name": Adder, "reward": [generous]}, groups=(3,), max_turns=2)
    assert [turn.rewards for turn in episode.turns] == [[1, 2], [103, -0.1]]
    assert (episode.rewards, episode.success) == ({"generous": 103}, False)


def test_our_form_is_not_called_without_an_answer(chats):
    env = chats | {"reward": lambda answer, row: 1 / 0, "tools": add}
    (episode,) = play_chat([call("add", '{"a": 4}') + END], env, max_turns=2)
    assert (episode.error, episode.total_reward, episode.rewards) == (None, 0, {"lambda": 0})


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions: [1], "must return a list of 2 rewards"),
        (lambda completions: [1, float("nan")], "finite"),
        (lambda completions: [1, "1"], "must return a number"),
        (lambda completions: 1 / 0, "In the reward judge: ZeroDivisionError"),
        (lambda completions: [None, None], "returned None"),
        (lambda solution_str, ground_truth: {"reward": 1}, "without 'score'"),
    ],
)
def test_a_reward_that_fails_leaves_its_episodes_out(chats, function, cause):
    for episode in play_chat([f"5{END}"], chats | {"reward": {"judge": function}}, groups=(0, 0)):
        assert not episode.usable
        assert cause in episode.error.splitlines()[-1]


def test_a_judge_whose_connection_breaks_is_asked_again_without_playing_again(chats, monkeypatch):
    monkeypatch.setattr("fastragen.rollout.batch.PAUSE", 0)
    faults = [ConnectionResetError()]

    def judge(completions):
        if faults:
            raise faults.pop()
        return [1] * len(completions)

    engine = EachItsOwn([f"5{END}"], [f"5{END}"])
    episodes = play_chat(engine, chats | {"reward": judge}, groups=(0, 0))
    assert [(episode.error, episode.total_reward) for episode in episodes] == [(None, 1)] * 2
    assert [len(own.requests[key]) for key, own in enumerate(engine.engines)] == [1, 1]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (None, "env.reward is missing"),
        (lambda completions, answer: [], "needs a column 'answer', and the data has question, prompt, solution"),
        (lambda solution_str, ground_truth, method: 0, "takes method, which it would not be given"),
        (lambda prediction, gold: 0, "takes gold, .* `ground_truth` for the row's answer"),
        (lambda answer, solution=None: 0, "takes solution, which it would not be given"),
        (lambda prediction, answer: 0, "answer and prediction, and both would be the model's reply"),
        (lambda solution_str, answer: 0, "both would be the model's reply"),
        (lambda data_source, ground_truth: 0, "two arguments"),
        (lambda *args, **kwargs: 0, "functools.wraps"),
        (lambda first, *args, **kwargs: 0, "functools.wraps"),
        (lambda text: 0, r"\(answer, row\), or take TRL's `completions`"),
        ({"a": {"function": is_five, "wieght": 2}}, "env.reward.a.wieght.*weight"),
        ({"a": {"weight": 2}}, "needs a function"),
        ({"a/b": is_five}, "a reward's name"),
        ({"function": is_five, "kwargs": {"scale": 2}}, "cannot be called as the config says"),
        ([is_five, is_five], "two functions of one name"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_any_episode(chats, reward, message):
    with pytest.raises(UserError, match=message):
        load_task(EnvConfig(**chats, reward=reward))


def test_a_config_of_the_first_release_still_asks_its_question_column(rows, caplog):
    env = rows(lambda n: {"question": f"Plain {n}", "prompt": user(f"Q{n}")}) | {"reward": is_five}
    (episode,) = play_chat([f"5{END}"], env, max_turns=1)
    assert (episode.format, episode.turns[0].observation[:5]) == ("tags", "Plain")
    assert "set env.question_column=prompt" in caplog.text


@pytest.mark.parametrize(
    "stored",
    [json.dumps, repr, lambda messages: [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]],
    ids=["JSON text", "as pandas saves it", "parts"],
)
def test_messages_however_they_are_stored(rows, stored):
    (episode,) = play_chat([f"5{END}"], rows(lambda n: {"prompt": stored(user(f"Q{n}"))}) | {"reward": is_five})
    assert episode.messages == user(episode.turns[0].observation) and len(episode.turns[0].observation) == 2


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "human", "content": "Q"}], "line 1: .*role must be one of"),
        ([*user("Q"), {"role": "assistant", "content": "A"}], "line 1: .*end with the assistant's"),
        ([{"role": "user", "content": [{"type": "audio"}]}], "line 1: .*only text and images"),
        ([{"role": "user", "text": "Q"}], "line 1: the last message in 'prompt' is empty"),
        (
            "[{'content': 'S', 'role': 'system'}\n {'content': 'Q', 'role': 'user'}]",
            "line 1: .*looks like chat messages",
        ),
    ],
)
def test_messages_that_make_no_prompt(rows, prompt, message):
    with pytest.raises(UserError, match=message):
        load_task(EnvConfig(**rows(lambda _: {"prompt": prompt}), reward=is_five))


def test_check_env_calls_tools_and_rewards(chats):
    options = {"data": chats["data"], "tools": [add], "reward": lambda completions: [0]}
    check_env("dataset", ["add(1, 2)", "5"], options)
    with pytest.raises(ValueError, match=r"add\('x'\), with seed .*wrong arguments"):
        check_env("dataset", ["add('x')"], options)
    with pytest.raises(ValueError, match=r"the reward lambda.*a list of 1 rewards"):
        check_env("dataset", ["5"], options | {"reward": lambda completions: 0})
