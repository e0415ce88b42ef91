"""Images through the whole loop. tests/model/test_vision.py has their values and gradients."""

import base64
import io
import json
import re
import select
import socket
import subprocess
import sys
import threading

import openai
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import fastragen
from fastragen.cli.program import main
from fastragen.config.schema import EnvConfig, VisionConfig
from fastragen.data.images.patches import images_in
from fastragen.envs.task.tools import tool_of
from fastragen.errors import RunError, UserError
from fastragen.model.io.loading import inspect_model
from fastragen.startup import assembly
from fastragen.trainer import Trainer
from fastragen.vision.processor import ImageProcessor
from tests.support.chat import END, TEMPLATE, add, call, play_chat
from tests.support.helpers import ROOT, read_lines, write_rows
from tests.support.jobs import results, run
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import train
from tests.support.vision import Gallery, Reference, file_of, noise, vision_folder

PPO = {"algorithm": {"name": "ppo", "kl_coef": 0.1}}
LORA = {"lora": {"rank": 4}, "algorithm": {"kl_coef": 0.1}}
TRAINED = {"vision": {"train": True}, "algorithm": {"kl_coef": 0.1}}


@pytest.fixture
def seeing(make_config, tmp_path_factory):
    def make(family="qwen3_vl", **changes):
        settings = {
            "model": {"name": vision_folder(tmp_path_factory, family)},
            "env": {"name": "tests.support.vision:Gallery"},
            "collapse": {"every": 1},
        }
        return make_config(**settings | changes)

    return make


def saved(config, name="train_000001"):
    return read_lines(f"{config.output_dir}/rollouts/{name}.jsonl")


def pixels_of(config, episode):
    return [Image.open(f"{config.output_dir}/rollouts/{image['file']}").convert("RGB") for image in episode["images"]]


@pytest.mark.parametrize("family", ["qwen3_vl", slow_case("idefics3")])
def test_each_image_is_encoded_once_for_every_model_and_saved_once(seeing, family, tmp_path):
    config = seeing(family, **PPO, train={"steps": 1, "token_budget": 50})
    (row,) = train(config)
    episodes = saved(config)
    files = {image["file"] for episode in episodes for image in episode["images"]}
    assert row["images/encoded"] == row["images/distinct"] == len(files) < 3 * len(episodes)
    assert {f"images/{path.name}" for path in tmp_path.glob("run/rollouts/images/*")} == files
    assert row["rollout/logprob_gap"] < 1e-4
    assert row["train/updates"] and row["critic/updates"]
    assert row["collapse_first_turn_sample/mi_estimate"] > 0  # the prompts differ in their pixels alone
    reference = Reference(config.model.name)
    plain = [
        e for e in episodes if all(e["tokens"][at] != reference.model.config.image_token_id for at in e["sampled"])
    ]
    assert len(plain) > 6
    for episode in plain:
        assert pixels_of(config, episode)[0].tobytes() == noise(episode["seed"], 32, 16).tobytes()
        expected = reference.logprobs(episode["tokens"], pixels_of(config, episode), episode["sampled"])
        assert episode["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_old_turns_leave_the_context_with_their_whole_images(seeing):
    config = seeing(rollout={"max_turns": 4, "context_turns": 2}, train={"steps": 1})
    (row,) = train(config)
    assert row["rollout/logprob_gap"] < 1e-4
    for episode in saved(config):
        last = episode["turns"][-1]
        assert sum(last["context"] <= image["start"] < last["start"] for image in episode["images"]) == 2


@pytest.mark.parametrize(
    ("family", "method"),
    [
        slow_case("qwen2_5_vl", TRAINED, id="qwen2_5_vl, encoder trained"),
        exhaustive_case("qwen3_vl", LORA, id="qwen3_vl, LoRA"),
        exhaustive_case("qwen3_5", PPO, id="qwen3_5, PPO"),
        slow_case("idefics3", TRAINED | LORA, id="idefics3, LoRA on the encoder too"),
    ],
)
def test_two_ranks_train_resume_and_export_what_one_process_trains(seeing, family, method, tmp_path):
    def config(name, steps):
        settings = {"train": {"steps": steps, "lr": 1e-4, "token_budget": 64}, "checkpoint": {"every": 1}}
        return seeing(family, **settings, **method, output_dir=str(tmp_path / name))

    def original():
        return AutoModelForImageTextToText.from_pretrained(config("", 1).model.name)

    def exported(name):
        if "lora" in method:
            return PeftModel.from_pretrained(original(), tmp_path / name / "model").merge_and_unload().state_dict()
        return type(original()).from_pretrained(tmp_path / name / "model").state_dict()

    expected = train(config("alone", 2))
    run(config("ranks", 1), ranks=2)
    run(config("ranks", 2), "--resume", ranks=2)
    rows = read_lines(tmp_path / "ranks/metrics.jsonl")
    for key in ("train/grad_norm", "train/entropy", "train/reward", "collapse_first_turn_sample/mi_estimate"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected], rel=1e-3, abs=1e-5)
    assert all(row["train/grad_norm"] > 0 and row["rollout/logprob_gap"] < 1e-4 for row in rows)
    before, alone, ranks = original().state_dict(), exported("alone"), exported("ranks")
    changed = [name for name in before if not torch.equal(before[name], ranks[name])]
    assert any("vis" in name for name in changed) == ("vision" in method)
    assert sum((ranks[n] - alone[n]).norm() for n in changed) < 0.05 * sum(
        (alone[n] - before[n]).norm() for n in changed
    )


@pytest.mark.parametrize("dtype", [exhaustive_case("float32"), slow_case("bfloat16")])
def test_a_resumed_run_that_trains_its_encoder_is_identical(seeing, tmp_path, dtype):
    whole, parted = (seeing(**TRAINED, output_dir=str(tmp_path / name)) for name in ("whole", "parted"))
    run(whole, f"model.dtype={dtype}")
    run(parted, f"model.dtype={dtype}", "train.steps=1")
    run(parted, f"model.dtype={dtype}", "--resume")
    (rows, weights), (other_rows, other_weights) = results(whole), results(parted)
    for row in rows + other_rows:
        assert row.pop("images/encoded") >= row["images/distinct"]
    assert rows == other_rows
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)


class Faulty(Gallery):
    """A third of the tasks show a bad image in their second turn."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        image, *rest = super().step(action)
        faults = {
            "cut": lambda: Image.open(io.BytesIO(file_of(noise(1, 64, 64))[:3000])),
            "huge": lambda: Image.new("1", (5000, 5000)),
            "thin": lambda: Image.new("RGB", (1000, 2)),
            "many": lambda: [image] * 9,
        }
        return faults[self.fault]() if self.seed % 3 == 0 else image, *rest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "truncated"), ("huge", "5,000 × 5,000"), ("thin", "1000 × 2"), ("many", "vision.max_images is 8")],
)
def test_a_bad_image_costs_its_episode_and_is_named(seeing, fault, message, caplog):
    config = seeing(env={"name": Faulty, "fault": fault}, train={"steps": 1}, vision={"max_images": 8})
    (row,) = train(config)
    assert (row["train/failed_episodes"], row["train/episodes"], row["train/updates"]) == (4, 8, 1)
    (seed,) = {episode["seed"] for episode in saved(config) if episode["error"]}
    assert f"In turn 2 of the task with seed {seed}" in caplog.text
    assert message in caplog.text


def screenshot() -> Image.Image:
    """Look at the screen."""
    return noise(0)


@pytest.mark.parametrize(
    "env",
    [
        {"name": "sokoban", "view": "image"},
        {"name": "tests.support.vision:Gallery"},
        {"name": "tests.support.synthetic:Lottery", "tools": [screenshot]},
        {"name": "mixture", "tasks": {"sokoban": None, "navigate": {"view": "image"}}},
    ],
)
def test_a_text_only_model_is_refused_before_its_weights_load(make_config, env, monkeypatch):
    monkeypatch.delattr(assembly, "load_model")
    with pytest.raises(UserError, match=r"gives images, but .* is a text-only model"):
        train(make_config().model_copy(update={"env": EnvConfig(**env)}))


def test_a_tools_image(tmp_path_factory):
    folder = vision_folder(tmp_path_factory, "qwen3_vl")
    model, tokenizer = inspect_model(folder)
    tokenizer.chat_template = TEMPLATE.read_text()
    images = ImageProcessor(folder, model, tokenizer, VisionConfig())
    (episode,) = play_chat([call("screenshot") + END, "5" + END], {"tools": screenshot}, tokenizer, images=images)
    ((start, image),) = images_in(episode.tokens)
    assert episode.turns[0].end < start < episode.turns[1].start
    assert image.picture.pixels().tobytes() == noise(0).tobytes()
    assert episode.success


def test_a_tools_images_keep_their_places_in_its_json():
    def look() -> dict:
        """Look."""
        return {"caption": "<image>", "shots": [noise(0), noise(1)]}

    output, _ = tool_of(look, True).run({}, 10)
    assert output.text.parts[::2] == ('{"caption": "<image>", "shots": [', ", ", "]}")
    assert output.text.parts[3].pixels().tobytes() == noise(1).tobytes()


def test_adapters_that_miss_an_encoder_that_is_to_be_trained(seeing):
    with pytest.raises(UserError, match="names no layer of the vision encoder"):
        train(seeing(lora={"rank": 2, "targets": ["q_proj"]}, vision={"train": True}))


def test_check_env_opens_the_images():
    with pytest.raises(UserError, match=r"showing its images.*5,000 × 5,000"):
        fastragen.check_env(Faulty, options={"fault": "huge"})


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def as_a_path(number, folder):
    noise(number).save(folder / f"{number}.png")
    return {"question": "What is it?", "image": f"{number}.png"}


def as_in_verl(number, folder):
    return {"prompt": [{"role": "user", "content": "<image>What?"}], "images": [{"bytes": file_of(noise(number))}]}


def as_in_trl(number, folder):
    content = [{"type": "image"}, {"type": "text", "text": "What?"}]
    return {"prompt": [{"role": "user", "content": content}], "image": {"bytes": file_of(noise(number)), "path": None}}


def as_for_openai(number, folder):
    content = [{"type": "image_url", "image_url": {"url": data_url(noise(number))}}, {"type": "text", "text": "What?"}]
    return {"prompt": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("make_row", "suffix"),
    [
        (as_a_path, "csv"),
        (as_a_path, "jsonl"),
        (as_in_verl, "parquet"),
        (as_in_trl, "parquet"),
        (as_for_openai, "jsonl"),
    ],
)
def test_a_data_sets_images(seeing, tmp_path, make_row, suffix):
    import pyarrow.csv
    import pyarrow.parquet

    rows = [make_row(number, tmp_path) | {"number": number} for number in range(4)]
    path = tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        write_rows(tmp_path, rows)
    else:
        write = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
        write(pyarrow.Table.from_pylist(rows), path)
    env = {"name": "dataset", "data": str(path), "reward": lambda answer, row: int(row["number"])}
    config = seeing(env=env, train={"steps": 1}, rollout={"group_size": 2}, collapse={"every": 0})
    train(config)
    episodes = saved(config)
    assert len({episode["return"] for episode in episodes}) == 3  # one question, but not one task
    for episode in episodes:
        (shown,) = pixels_of(config, episode)
        assert shown.tobytes() == noise(round(episode["return"])).tobytes()


def looking(row, endpoint):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = []
    for number in range(2):
        part = {"type": "image_url", "image_url": {"url": data_url(noise(row["seed"] + 10 * number))}}
        messages.append({"role": "user", "content": [{"type": "text", "text": "And this?"}, part]})
        reply = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message.content
        messages.append({"role": "assistant", "content": reply})
    return len(reply)


def test_an_agents_images(seeing):
    config = seeing(env={"name": "agent", "run": looking}, rollout={"think_budget": None}, train={"steps": 1})
    (row,) = train(config)
    assert (row["train/failed_episodes"], row["images/distinct"]) == (0, 6)
    assert row["rollout/logprob_gap"] < 1e-4
    for episode in saved(config):
        expected = [noise(episode["seed"] + 10 * number).tobytes() for number in range(2)]
        assert [image.tobytes() for image in pixels_of(config, episode)][-2:] == expected


@pytest.mark.parametrize("kind", ["address", "path"])
def test_the_endpoint_fetches_nothing(seeing, tmp_path, kind):
    listener = socket.create_server(("127.0.0.1", 0))
    noise(0).save(path := tmp_path / "private.png")
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/image.png" if kind == "address" else str(path)

    def agent(row, endpoint):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        client.chat.completions.create(model=endpoint.model, messages=[{"role": "user", "content": content}])

    with pytest.raises(RunError, match="nothing is fetched"):
        train(seeing(env={"name": "agent", "run": agent}, rollout={"think_budget": None}))
    with listener:
        assert not select.select([listener], [], [], 0)[0]


@pytest.mark.slow
def test_saved_rollouts_are_read_back_from_a_moved_folder(seeing, tmp_path, capsys):
    config = seeing(train={"steps": 1}, collapse={"every": 1, "samples": 12})
    (row,) = train(config)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    rollouts = moved / "rollouts/train_000001.jsonl"
    capsys.readouterr()
    assert main(["diagnose", str(rollouts), "--model", config.model.name, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["mi_estimate"] == pytest.approx(row["collapse_first_turn_sample/mi_estimate"], abs=1e-4)
    assert main(["show", str(moved)]) == 0
    assert f"First [{read_lines(rollouts)[0]['images'][0]['file']}] and [" in capsys.readouterr().out
    write_rows(rollouts.parent, [episode | {"success": True} for episode in read_lines(rollouts)], rollouts.name)
    sft = {"data": str(rollouts), "only_successes": True}  # a random model's replies are all closed for it
    warm = fastragen.sft(config, overrides={"sft": sft, "train.mini_batch": 12, "train.lr": 0})
    sampled = [logprob for episode in read_lines(rollouts) for logprob in episode["logprobs"]]
    assert warm.metrics[0]["train/loss"] == pytest.approx(-sum(sampled) / len(sampled), rel=1e-4)


def test_a_warm_start_names_its_own_column_of_images(seeing, tmp_path):
    (tmp_path / "0.png").write_bytes(file_of(noise(0)))
    data = write_rows(tmp_path, [{"prompt": "What?", "completion": "Up", "photo": "0.png"}])
    config = seeing(env={"name": "navigate"}, train={"steps": 1}, sft={"data": data, "image_column": "photo"})
    assert fastragen.sft(config).metrics[-1]["images/distinct"] == 1
    with pytest.raises(UserError, match=r"no column 'scan'\. Set sft\.image_column to one of"):
        fastragen.sft(config, overrides={"sft.image_column": "scan", "output_dir": str(tmp_path / "other")})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sokoban", "frozen_lake", "navigate"])
def test_a_built_in_task_is_imitated_from_its_drawings(seeing, name):
    settings = {
        "rollout": {"max_turns": 5},
        "train": {"steps": 1, "mini_batch": 3},
        "eval": {"every": 1, "episodes": 1},
    }
    config = seeing(env={"name": name, "view": "image"}, **settings)
    row = fastragen.sft(config).metrics[-1]
    assert row["images/distinct"] >= 2
    assert (row["train/success"], row["train/updates"], row["val/failed_episodes"]) == (1, 1, 0)


def length_of(completions, **_):
    return [len(str(completion)) for completion in completions]


@pytest.mark.parametrize("case", ["tags", *map(slow_case, ["chat", "tools", "agent", "sft", "qwen3_5", "qwen3_vl"])])
def test_a_run_on_text_enters_no_image_code_once_it_has_started(make_config, tmp_path_factory, monkeypatch, case):
    rows = [{"prompt": [{"role": "user", "content": f"Q{n}"}], "answer": "5"} for n in range(20)]
    data = write_rows(tmp_path_factory.mktemp("text"), rows)
    chat = {"model": {"chat_template": str(TEMPLATE)}, "rollout": {"format": "chat", "think_budget": None}}
    changes = {
        "chat": chat,
        "tools": chat | {"env": {"name": "dataset", "data": str(data), "tools": [add], "reward": length_of}},
        "agent": chat | {"env": {"name": "agent", "run": "tests.test_agent_training:chatting"}},
        "sft": {"env": {"name": "frozen_lake"}},
        "qwen3_5": {"env": {"name": "sokoban"}},
    }.get(case, {})
    if case.startswith("qwen"):  # these can see
        changes["model"] = {"name": vision_folder(tmp_path_factory, case)}
    every_part = {"train": {"steps": 1}, "collapse": {"every": 1}, "eval": {"every": 1, "episodes": 2}}
    entered = set()
    untraced = Trainer.run

    def note(frame, *_):
        entered.add(frame.f_code)

    def traced(trainer):
        threading.settrace(note)
        sys.settrace(note)
        try:
            return untraced(trainer)
        finally:
            sys.settrace(None)
            threading.settrace(None)

    monkeypatch.setattr(Trainer, "run", traced)
    (fastragen.sft if case == "sft" else fastragen.train)(make_config(**every_part | changes))
    names = {f"{code.co_filename.removeprefix(str(ROOT))}:{code.co_name}" for code in entered}
    assert "/fastragen/model/scoring.py:sweep" in names
    assert not {name for name in names if re.match(r"/fastragen/.*\b(vision|images)\b.*:", name)}


def test_a_tools_result_without_images_enters_no_image_code(monkeypatch):
    def look_up() -> dict:
        """Find a record."""
        return {"name": "a", "sizes": [1, 2.5, None]}

    monkeypatch.delattr("fastragen.data.messages.is_pil_image")
    assert json.loads(tool_of(look_up, True).run({}, 10)[0].text) == look_up()


@pytest.mark.slow
def test_text_needs_no_pillow(seeing):
    """Not even with a model that can see."""
    config = seeing(env={"name": "sokoban"}, train={"steps": 1}).written_out()
    program = f"import sys; sys.modules['PIL'] = None; import fastragen; fastragen.train({config!r})"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    assert load_file(f"{config['output_dir']}/model/model.safetensors")
