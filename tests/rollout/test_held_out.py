"""A warm start is not shown what validation asks."""

import json

import pytest

import fastragen
from fastragen.config.schema import EnvConfig
from fastragen.envs.task.registry import load_task
from fastragen.errors import UserError
from fastragen.run.folder import write_episodes
from tests.support.chat import END, play_chat
from tests.support.data_sets import TASKS, chat, image_file
from tests.support.helpers import read_lines, write_rows
from tests.support.lessons import demonstrations, learnt, lessons
from tests.support.vision import vision_folder

COUNT = 30


def question(n):
    return f"Ann has {n} apples and buys {n % 7} more. How many has she?"


def taught_numbers(folder, rows, env, **options):
    return {int(learnt(episode).removesuffix(END)) for episode in lessons(folder, rows, env, **options)}


def trained_ids(env):
    return {problem.row["id"] for problem in load_task(EnvConfig(**env)).make().train}


@pytest.mark.parametrize("task", ["dataset", "agent", "trl"])
@pytest.mark.parametrize("asked", [question, lambda n: f"[{n}, 1, 2]"])
def test_one_file_for_both(task, asked, tmp_path, caplog):
    data = write_rows(tmp_path, [{"id": n, "prompt": asked(n), "completion": str(n)} for n in range(COUNT)])
    env = TASKS[task] | {"data": data}
    assert taught_numbers(tmp_path, data, env) == trained_ids(env) != set(range(COUNT))
    assert "3 of the 30 episodes" in caplog.text and "validation question" in caplog.text


@pytest.mark.parametrize(("column", "options"), [("question", {}), ("number", {"question_column": "number"})])
def test_one_file_for_both_whose_messages_word_the_question_otherwise(column, options, tmp_path):
    rows = [{"id": n, column: 1000 + n, "messages": chat(f"Is {1000 + n} odd?", str(n))} for n in range(COUNT)]
    env = TASKS["dataset"] | {"data": write_rows(tmp_path, rows)} | options
    assert taught_numbers(tmp_path, env["data"], env) == trained_ids(env) != set(range(COUNT))


@pytest.mark.parametrize(
    ("asked", "shown"),
    [
        (question, lambda n: chat(question(n).upper().replace(" ", "  "), system="Be brief.")),
        (question, lambda n: chat(f"Question: {question(n)}\nAnswer:")),
        (question, lambda n: chat("Hello.", "", question(n))),
        (question, lambda n: chat("Go on.", system=question(n))),
        (lambda n: chat(question(n), system="Be kind."), lambda n: chat(question(n))),
        (lambda n: f"{question(n)} Think step by step.", lambda n: chat(f"Question: {question(n)}\nAnswer:")),
        (lambda n: f"Is {n} odd? Say {n % 5} words.", lambda n: chat(f"Is {n} odd?")),
        (lambda n: "1" + " + 1" * n, lambda n: chat("Compute 1" + " + 1" * n + " now.") if n else chat("1")),
        (lambda n: n, lambda n: chat(str(n))),
        (lambda n: f"小明有{n}个苹果", lambda n: chat(f"请回答小明有{n}个苹果吗")),
    ],
)
def test_a_question_is_found_in_another_layout_and_the_others_stay(asked, shown, tmp_path):
    env = TASKS["dataset"] | {"data": write_rows(tmp_path, [{"id": n, "question": asked(n)} for n in range(COUNT)])}
    rows = [{"prompt": shown(n), "completion": str(n)} for n in range(COUNT)]
    rows.append({"prompt": "Ann has how many?", "completion": "99"})
    assert taught_numbers(tmp_path, rows, env) == trained_ids(env) | {99}


@pytest.mark.parametrize("cells", [lambda n: {"prompt": f"Put otherwise, {n}?", "topic": n // 3}, lambda n: {}])
def test_a_family_is_left_out_whole(cells, tmp_path):
    rows = [{"id": n, "question": question(n), "topic": n // 3} for n in range(COUNT)]
    env = TASKS["dataset"] | {"data": write_rows(tmp_path, rows), "family_column": "topic"}
    env["val_data"] = write_rows(tmp_path, [{"id": 99, "question": "Another?", "topic": 0}], "val.jsonl")
    chats = [{"prompt": question(n), "completion": str(n)} | cells(n) for n in range(COUNT)]
    assert taught_numbers(tmp_path, chats, env) == set(range(3, COUNT))


def test_a_rephrasing_of_a_validation_question_is_left_out(tmp_path):
    rows = [{"id": n, "question": question(n), "answer": 1} for n in range(COUNT)]
    env = TASKS["math"] | {"data": write_rows(tmp_path, rows)}
    chats = [{"prompt": f"So, {n}?", "original_question": question(n), "completion": str(n)} for n in range(COUNT)]
    assert taught_numbers(tmp_path, chats, env) == trained_ids(env)


def test_rows_that_share_their_prompt_are_told_by_their_cells(tmp_path):
    rows = [{"id": n, "prompt": "Plan a trip.", "budget": n} for n in range(COUNT)]
    env = TASKS["agent"] | {"data": write_rows(tmp_path, rows)}
    chats = [row | {"id": 0, "completion": str(row["id"])} for row in rows]
    assert taught_numbers(tmp_path, chats, env) == trained_ids(env)


def test_every_task_of_a_mixture_counts_and_nothing_left_is_refused(tmp_path):
    data = write_rows(tmp_path, [{"question": question(n)} for n in range(COUNT)])
    tasks = {
        label: TASKS["dataset"]
        | {"data": data, "val_data": write_rows(tmp_path, [{"question": question(n)}], f"{n}.json")}
        for n, label in enumerate("ab")
    }
    env = {"name": "mixture", "tasks": tasks}
    chats = [{"task": "a", "prompt": question(n), "completion": str(n)} for n in range(3)]
    assert taught_numbers(tmp_path, chats, env) == {2}
    with pytest.raises(UserError, match=r"No episode .* they ask a validation question"):
        lessons(tmp_path, chats[:2], env)


def test_a_generated_tasks_validation_boards_are_left_out(tmp_path):
    task = load_task(EnvConfig(name="frozen_lake"))
    boards = [task.make().reset(seed=3, options={"split": split})[0] for split in ("train", "val")]
    chats = [{"prompt": board, "completion": str(n)} for n, board in enumerate(boards)]
    assert taught_numbers(tmp_path, chats, {"name": "frozen_lake"}) == {0}


def test_saved_episodes_are_told_by_their_question_or_else_by_their_seed(tmp_path):
    env = TASKS["dataset"] | {"data": write_rows(tmp_path, [{"question": question(n)} for n in range(COUNT)])}
    episodes = play_chat([f"5{END}"], env | {"val_share": 0.01}, groups=range(COUNT - 1), format="chat")
    write_episodes(tmp_path / "saved.jsonl", 1, "train", episodes)
    kept = {episode.turns[0].observation for episode in lessons(tmp_path, tmp_path / "saved.jsonl", env)}
    assert kept == {problem.question for problem in load_task(EnvConfig(**env)).make().train}
    write_episodes(tmp_path / "saved.jsonl", 1, "val", play_chat([f"5{END}"], groups=(0, 2**24), format="chat"))
    assert [episode.seed for episode in lessons(tmp_path, tmp_path / "saved.jsonl")] == [2**24]


def test_a_copy_of_a_validation_image_is_left_out_whatever_is_asked_of_it(tmp_path):
    for n in range(COUNT):
        (tmp_path / f"{n}.png").write_bytes(image_file(n))
        (tmp_path / f"copy{n}.bmp").write_bytes(image_file(n, "BMP"))
    rows = [{"id": n, "prompt": "What?", "image": f"{n}.png"} for n in range(COUNT)]
    env = TASKS["dataset"] | {"data": write_rows(tmp_path, rows)}
    chats = [{"prompt": ("What?", "Name it.")[n % 2], "image": f"copy{n}.bmp", "completion": n} for n in range(COUNT)]
    items = demonstrations(tmp_path, chats, env).items
    assert {int(item.exchanges[0].reply.actions[0]) for item in items} == trained_ids(env)


@pytest.mark.slow
def test_verls_gsm8k_and_the_plain_one_ask_the_same(data, tmp_path):
    env = TASKS["dataset"] | {"data": str(data / "verl/gsm8k_test.parquet")}
    rows = [*read_lines(data / "gsm8k/test.jsonl"), *read_lines(data / "gsm8k/train_1000.jsonl")]
    chats = [{"prompt": f"Q: {row['question']}\nA:", "completion": str(n)} for n, row in enumerate(rows)]
    kept = {int(item.exchanges[0].reply.actions[0]) for item in demonstrations(tmp_path, chats, env).items}
    val = {problem.row["extra_info"]["question"] for problem in load_task(EnvConfig(**env)).make().val}
    assert kept == {n for n, row in enumerate(rows) if row["question"] not in val} and len(val) == 132


@pytest.mark.slow
@pytest.mark.parametrize("source", ["env.val_data", "sft.data", pytest.param("env.data", marks=pytest.mark.exhaustive)])
def test_an_image_that_is_replaced_is_noticed_on_resuming(source, make_config, tmp_path, tmp_path_factory):
    files = {}
    for number, name in enumerate(["env.data", "env.val_data", "sft.data"]):
        (tmp_path / f"{name}.png").write_bytes(image_file(number))
        row = {"prompt": "What?", "completion": "Up", "image": f"{name}.png"}
        files[name] = write_rows(tmp_path, [row], f"{name}.jsonl")
    config = make_config(
        model={"name": vision_folder(tmp_path_factory, "qwen3_vl")},
        env=TASKS["dataset"] | {"data": files["env.data"], "val_data": files["env.val_data"]},
        sft={"data": files["sft.data"]},
        train={"steps": 1},
    )
    fastragen.sft(config)
    record = tmp_path / "run/data.json"
    stored = json.loads(record.read_text())
    stored["sha256"] = {label: stored["sha256"][label] for label in ("", "sft.data")}  # as the last release has it
    record.write_text(json.dumps(stored))
    assert fastragen.sft(config, overrides={"train.steps": 2}, resume=True).metrics[-1]["step"] == 2
    (tmp_path / f"{source}.png").write_bytes(image_file(9))
    with pytest.raises(UserError, match=rf"The data of {source[:3]}\S* has changed"):
        fastragen.sft(config, overrides={"train.steps": 3}, resume=True)
