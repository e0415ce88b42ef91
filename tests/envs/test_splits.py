"""No validation question is trained on, whichever task reads the data."""

import base64

import pytest

from fastragen.config.schema import EnvConfig
from fastragen.data.images import pictures
from fastragen.envs.task.mixture import Mixture, kept_apart
from fastragen.envs.task.registry import load_task
from fastragen.errors import UserError
from tests.support.data_sets import TASKS, chat, image_file, loaded, split_of
from tests.support.helpers import vectors, write_rows


def sides(task, of=lambda row: row["id"] // 2):
    env = task.make()
    return [{of(problem.row) for problem in side} for side in (env.train, env.val)]


def twice(cells, count=80):
    """Rows 2n and 2n + 1 are to ask question n. The second is in capitals, and comes from elsewhere."""
    texts = (f"What is {n // 2} squared?" if n % 2 else f"WHAT is  {n // 2} squared? " for n in range(count))
    return [{"id": n, "source": n % 2} | cells(text, n) for n, text in enumerate(texts)]


@pytest.mark.parametrize("stored", vectors("splits_1fbdb0a"), ids=lambda stored: stored["name"])
def test_a_sound_split_and_its_digest_are_those_of_the_last_release(stored, tmp_path):
    assert split_of(stored["name"], tmp_path) == stored


@pytest.mark.parametrize(
    ("task", "cells"),
    [
        ("agent", lambda text, n: {"question": text}),
        ("agent", lambda text, n: {"question": text if n > 1 else (7, "7")[n]}),
        ("agent", lambda text, n: {"question": text} if n > 1 else {"source": 0}),
        ("agent", lambda text, n: {"task": text}),
        ("agent", lambda text, n: {"instruction": "Compute.", "input": text}),
        ("agent", lambda text, n: {"prompt": "Be brief.", "query": text}),
        ("agent", lambda text, n: {"messages": chat(text, f"It is {n}.")}),
        ("agent", lambda text, n: {"wording": text, "source": 0, "exampleId": f"e{n}"}),
        ("agent", lambda text, n: {"wording": text, "name": f"task-{n}", "meta": {"id": n}}),
        ("agent", lambda text, n: {"prompt": "Plan a trip.", "budget": n // 2, "source": 0}),
        ("trl", lambda text, n: {"prompt": chat(text)}),
        ("trl", lambda text, n: {"prompt": chat("Count."), "target": n // 2, "source": 0}),
        ("dataset", lambda text, n: {"prompt": chat(text, system=("Be brief.", "Be kind.")[n % 2])}),
    ],
)
def test_a_question_that_is_there_twice_stays_on_one_side(task, cells, tmp_path):
    train, val = sides(loaded(task, tmp_path, twice(cells)))
    assert (len(train), len(val), train & val) == (36, 4, set())


@pytest.mark.parametrize("questions", [5, 20])
def test_many_copies_do_not_swell_validation(questions, tmp_path):
    rows = [{"id": n, "question": f"What is {n % questions} squared?"} for n in range(200)]
    train, val = sides(loaded("agent", tmp_path, rows), lambda row: row["question"])
    assert (len(val), len(train)) == (max(1, questions // 10), questions - len(val))


@pytest.mark.parametrize("task", ["agent", "trl", "dataset"])
def test_val_data_is_taken_out_whatever_its_other_columns_and_system_prompt(task, tmp_path):
    rows = twice(lambda text, n: {"prompt": chat(text, system="Be brief.")})
    train, _ = sides(loaded(task, tmp_path, rows, val=[{"id": 0, "prompt": "what is 3 squared?", "level": 1}]))
    assert train == set(range(40)) - {3}


def test_one_prompt_for_all_leaves_training_its_other_rows(tmp_path):
    rows = [{"id": n, "prompt": "Count.", "target": n} for n in range(20)]
    task = loaded("trl", tmp_path, rows, val=[{"id": 99, "prompt": "Count.", "target": 3}])
    assert sides(task, lambda row: row["target"]) == [set(range(20)) - {3}, {3}]


def test_a_named_question_is_never_taken_for_an_instruction(tmp_path):
    rows = [{"id": n, "source": n % 10, "question": f"What is {n // 10} squared?"} for n in range(80)]
    train, val = sides(loaded("agent", tmp_path, rows, question_column="question"), lambda row: row["question"])
    assert (len(train), len(val), train & val) == (7, 1, set())


def test_the_column_that_tells_rows_apart_can_be_named(tmp_path):
    rows = [{"prompt": f"Play level {n % 20}.", "board": n} for n in range(80)]
    with pytest.raises(UserError, match=r"Every question .* env\.question_column"):
        loaded("agent", tmp_path, rows[:60], val=rows[60:])
    assert loaded("agent", tmp_path, rows[:60], val=rows[60:], question_column="board").counts["train"] == 60


@pytest.mark.parametrize("task", ["dataset", "agent", "trl"])
@pytest.mark.parametrize("copy", ["file", "bmp", "bytes"])
def test_a_copy_of_an_image_is_the_same_question(task, copy, tmp_path):
    def cell(n):
        file = image_file(n // 2, "BMP" if n % 2 and copy == "bmp" else "PNG")
        if n % 2 and copy == "bytes":
            return f"data:image/png;base64,{base64.b64encode(file).decode()}"
        (tmp_path / f"{n}.png").write_bytes(file)
        return f"{n}.png"

    rows = [{"id": n, "prompt": "What?", "image": cell(n), "source": n % 2} for n in range(40)]
    train, val = sides(loaded(task, tmp_path, rows))
    assert (len(train), len(val), train & val) == (18, 2, set())
    assert sides(loaded(task, tmp_path, rows[::2], val=rows[1:6:2])) == [set(range(3, 20)), {0, 1, 2}]


def test_other_images_under_the_same_names_are_other_questions(tmp_path):
    rows = [{"prompt": "What?", "image": f"{n}.png"} for n in range(4)]
    for side, first in (("train", 0), ("val", 10)):
        (tmp_path / side).mkdir()
        for n in range(4):
            (tmp_path / side / f"{n}.png").write_bytes(image_file(first + n))
    task = loaded("dataset", tmp_path / "train", rows, val_data=write_rows(tmp_path / "val", rows))
    assert task.counts == {"train": 4, "val": 4}


def test_only_images_whose_words_another_row_has_are_decoded(tmp_path, monkeypatch):
    decoded = []
    monkeypatch.setattr(pictures, "_digest_of", lambda file: decoded.append(file) or file.hex())
    for n in range(20):
        (tmp_path / f"{n}.png").write_bytes(image_file(n))
    loaded("dataset", tmp_path, [{"prompt": f"Is it {max(n, 1)}?", "image": f"{n}.png"} for n in range(20)])
    assert sorted(decoded) == sorted([image_file(0), image_file(1)])


def test_a_mixtures_task_does_not_train_on_anothers_validation(tmp_path):
    data = write_rows(tmp_path, [{"id": n, "question": f"What is {n} squared?"} for n in range(40)])
    options = {"a": TASKS["dataset"] | {"data": data, "val_share": 0.25}, "b": TASKS["agent"] | {"data": data}}
    tasks = kept_apart(Mixture(EnvConfig(name="mixture", tasks=options)).each(load_task))
    (_, val), (train, _) = (sides(task, lambda row: row["id"]) for task in tasks.values())
    assert (train, tasks["b"].counts["train"]) == (set(range(40)) - val, 30)
