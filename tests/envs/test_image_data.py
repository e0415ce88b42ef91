"""Data sets with images, as people save them."""

import base64
import shutil

import pytest

from fastragen.config.schema import EnvConfig
from fastragen.data.messages import as_text, pictures_of
from fastragen.envs.task.data import forget_shared
from fastragen.envs.task.registry import load_task
from fastragen.envs.task.rewards import TrainerState, Transcript
from fastragen.errors import UserError
from tests.support.chat import is_five
from tests.support.helpers import write_rows
from tests.support.tiers import slow_case
from tests.support.vision import file_of, noise


@pytest.fixture
def load(tmp_path):
    (tmp_path / "data/in").mkdir(parents=True)
    for number in range(12):
        for suffix in (".png", ""):
            (tmp_path / f"data/in/{number}{suffix}").write_bytes(file_of(noise(number)))

    def load(make_row, folder="data", **options):
        forget_shared()
        data = write_rows(tmp_path / folder, [{"n": n, "prompt": "What?"} | make_row(n) for n in range(12)])
        return load_task(EnvConfig(**{"name": "dataset", "data": data, "reward": is_five} | options))

    return load


def shown(problem):
    return [picture.pixels().tobytes() for picture in pictures_of(problem.prompt)]


def with_part(part):
    return [{"role": "user", "content": [{"type": "image"} | part, {"type": "text", "text": "What?"}]}]


@pytest.mark.parametrize(
    "make_row",
    [
        lambda n: {"image": f"in/{n}"},
        lambda n: {"image": f"in\\{n}.png"},
        lambda n: {"image": base64.b64encode(file_of(noise(n))).decode()},
        lambda n: {"images": [{"image_url": {"url": f"in/{n}.png"}}]},
        lambda n: {"image": f"in/{n}.png"} if n % 2 else {"images": [f"in/{n}.png"]},
        lambda n: {"prompt": with_part({"image": f"file://in/{n}.png"})},
        lambda n: {"prompt": with_part({"image": f"in/{n}.png"}), "image": f"in/{n}.png"},
    ],
)
def test_each_row_shows_its_image_once(load, make_row):
    env = load(make_row).make()
    assert all(shown(problem) == [noise(problem.row["n"]).tobytes()] for problem in env.train + env.val)


def test_a_list_as_numpy_prints_it(load):
    problem = load(lambda n: {"images": f"['in/{n}.png' 'in/0.png']"}).make().val[0]
    assert shown(problem) == [noise(problem.row["n"]).tobytes(), noise(0).tobytes()]


def test_the_first_row_does_not_decide_for_the_column(load):
    assert load(lambda n: {"image": f"in/{n}.png" if n else "N/A"}).gives_images
    assert not load(lambda n: {"image": "python:3.11", "prompt": str(n)}).gives_images


def test_the_split_does_not_depend_on_where_the_data_lies(load, tmp_path):
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    splits = [
        load(lambda n: {"image": f"in/{n}.png"}, folder, val_share=0.25).make().val for folder in ("data", "copy")
    ]
    assert [problem.row for problem in splits[0]] == [problem.row for problem in splits[1]]


def test_a_row_that_lacks_its_image_is_named(load):
    with pytest.raises(UserError, match=r"line 4: the text has 1 places for an image, but there are 0"):
        load(lambda n: {"prompt": "<image>What?", "image": "" if n == 3 else f"in/{n}.png"})


@pytest.mark.parametrize("name", ["dataset", "math"])
@pytest.mark.parametrize("prompt", ["How many are there?", "<image>What?", with_part({})])
def test_missing_files_are_refused(load, prompt, name):
    with pytest.raises(UserError, match=r"are not there, such as .*data/0\.png.* set env\.image_column=false"):
        load(lambda n: {"prompt": prompt, "image": f"{n}.png", "answer": 5}, name=name)


@pytest.mark.parametrize(
    "make_row",
    [
        lambda n: {"prompt": f"<image>Write the HTML of page {n}."},
        lambda n: {"prompt": f"Look at <image> and find x{n}. Use <think> tags."},
        lambda n: {"prompt": [{"role": "system", "content": str(n)}, *with_part({})]},
        lambda n: {"prompt": f"Find x{n}.\n<image>", "image_path": f"in/{n}.png"},
        lambda n: {"prompt": f"Find x{n} in the figure.", "image_path": f"in/{n}.png"},
        lambda n: {"prompt": f"Is {n} in this picture?", "image": f"https://example.com/{n}.png"},
        lambda n: {"prompt": f"Which animal? {n % 2}", "image": f"https://example.com/{n}.png"},
    ],
)
def test_a_prompt_that_needs_an_image_is_not_asked_without_it(load, make_row):
    with pytest.raises(UserError, match=r"line \d: its prompt needs an image.* set env\.image_column=false"):
        load(make_row)
    assert not load(make_row, image_column=False).gives_images


@pytest.mark.parametrize(
    "make_row",
    [
        lambda n: {"prompt": f"Describe product {n}.", "image": f"https://example.com/{n}.png"},
        lambda n: {"prompt": f"Describe product {n}.", "photo": f"in/{n}.png"},
        lambda n: {"prompt": f"Count the <image> elements in file {n}."},
        lambda n: {"prompt": f"What does `docker run <image>` do in version {n}?"},
        lambda n: {"prompt": f"Parse this:\n<image>\n{n}\n</image>"},
        lambda n: {"prompt": f"Build the image for {n}.", "image": "python:3.11"},
    ],
)
def test_a_task_of_text_stays_one(load, make_row):
    task = load(make_row)
    problem = task.make().val[0]
    assert (task.gives_images, problem.prompt) == (False, problem.row["prompt"])


@pytest.mark.parametrize("prompt", ["How long?", [{"role": "user", "content": "<image>How long?"}]])
def test_math_shows_a_rows_image(load, prompt):
    task = load(lambda n: {"prompt": prompt, "images": [f"in/{n}.png"], "answer": n}, name="math")
    env = task.make()
    (picture,) = pictures_of(env.reset(seed=0, options={"split": "train"})[0])
    assert task.gives_images
    assert picture.pixels().tobytes() == noise(env.row["n"]).tobytes()
    assert env.step(str(env.row["n"]))[1] == 1


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({"answer": "a", "context": "A passage."}, {"name": "search"}),
        slow_case({"tests": "assert f() == 1"}, {"name": "code", "sandbox": "subprocess"}),
    ],
)
def test_a_task_that_shows_only_text_refuses_images(load, cells, options):
    for make_row in (lambda n: {"question": f"f{n}", "image": f"in/{n}.png"}, lambda n: {"question": f"<image>{n}"}):
        with pytest.raises(UserError, match=r"shows only text.* set env\.image_column=false"):
            load(lambda n, make_row=make_row: cells | make_row(n), **options)
    assert load(lambda n: cells | make_row(n), image_column=False, **options).counts == {"train": 11, "val": 1}


def test_the_column_can_be_ignored(load):
    task = load(
        lambda n: {"prompt": [{"role": "system", "content": str(n)}, *with_part({})], "image": "x.png"},
        image_column=False,
    )
    assert (task.gives_images, as_text(task.make().val[0].prompt)) == (False, "What?")


def test_a_trl_reward_gets_text_for_a_prompt_that_is_text(load):
    def is_text(prompts, completions, **_):
        return [isinstance(completions[0], str)]

    task = load(lambda n: {"image": f"in/{n}.png"}, reward=is_text)
    problem = task.make().val[0]
    transcript = Transcript(problem.row, "", "", [], [{"role": "user", "content": problem.prompt}], [], None)
    assert task.rewards[0].score([transcript], TrainerState(), 10)[0].value == 1
