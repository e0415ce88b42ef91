"""`fastragen export`."""

import copy
import errno
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, Idefics3Processor

from fastragen.cli.program import main
from fastragen.model.io.saving import SafetensorsWriter
from fastragen.model.lora import plain_weights
from fastragen.rollout.driver import Driver
from tests.support.helpers import ROOT, read_lines
from tests.support.synthetic import random_model, save_model
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import make_trainer, train
from tests.support.vision import Reference, noise, save_vision_model, template_with

TOKENS = torch.arange(3, 20)[None]


def trained(config):
    """Return the run's folder, and the logits after each step."""
    trainer = make_trainer(config)
    model = trainer.parts.policy.decoder.model
    logits = {}
    plain = copy.deepcopy(model)

    def record(row, _):
        plain.load_state_dict(model.state_dict())
        logits[row["step"]] = plain(TOKENS).logits.detach()

    trainer.callback = record
    trainer.run()
    return Path(config.output_dir), logits


def export(source, folder, *flags):
    assert main(["export", str(source), str(folder), *flags]) == 0
    assert AutoTokenizer.from_pretrained(folder).chat_template
    kind = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    return kind.from_pretrained(folder)


def test_a_checkpoint_or_a_runs_best(make_config, tmp_path, capsys):
    run, logits = trained(make_config(train={"steps": 3}, eval={"every": 1}, checkpoint={"every": 1, "keep": 3}))
    rows = [row | {"val/success": [0.9, 0.2, 0.7, 0.1][row["step"]]} for row in read_lines(run / "metrics.jsonl")]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    torch.testing.assert_close(export(run / "checkpoints/step_000001", tmp_path / "a")(TOKENS).logits, logits[1])
    best = export(run, tmp_path / "new/b")
    torch.testing.assert_close(best(TOKENS).logits, logits[2])
    assert "step 2, whose validation success was 70.0%" in capsys.readouterr().out

    (tmp_path / "empty").mkdir()
    halved = export(run, tmp_path / "empty", "--dtype", "bfloat16")
    torch.testing.assert_close(halved.state_dict(), best.bfloat16().state_dict(), rtol=0, atol=0)

    shutil.rmtree(run / "checkpoints")
    torch.testing.assert_close(export(run, tmp_path / "c")(TOKENS).logits, logits[3])
    assert "step 2, whose weights were not kept" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["", "model", "checkpoints/step_000002"])
def test_lora_as_an_adapter_or_merged(source, make_config, tmp_path):
    run, logits = trained(make_config(lora={"rank": 2}, train={"lr": 1e-2}))
    for name, flags in (("own", []), ("merged", ["--merged"])):
        model = export(run / source, tmp_path / name, *flags)
        assert hasattr(model, "peft_config") == (name == "own")
        torch.testing.assert_close(model(TOKENS).logits, logits[2], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(logits[1], logits[2], atol=1e-2)


def test_what_is_refused_leaves_nothing_behind(make_config, tmp_path, capsys):
    run, _ = trained(make_config(train={"steps": 1}))
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in (
        ([run, run / "model"], "overwrites nothing"),
        ([run, tmp_path / "out", "--adapter"], "no adapter"),
        ([tmp_path / "nowhere", tmp_path / "out"], "There is no folder"),
        ([run / "rollouts", tmp_path / "out"], "neither a run"),
    ):
        assert main(["export", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the first release's runs, which have steps 0 to 2, and a checkpoint of the last."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/release/ba9744c", tmp_path / "stored"))


def set_validations(*validations):
    rows = read_lines(Path("grpo/metrics.jsonl"))
    for row, (success, reward) in zip(rows, validations, strict=True):
        row |= {"val/success": success, "val/reward": reward}
    Path("grpo/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("source", "validations", "notice"),
    [
        ("grpo", [(0.53, 0), (0, 0), (0, 0)], "was better: it had a validation success of 53.0%, against 0.0%"),
        ("grpo/model", [(0, 0.5), (0, 0), (0, 0.25)], "was better: it had a validation reward of 0.5, against 0.25"),
        ("grpo", [(0.5, 1), (0.5, 1), (0.5, 1)], ""),
    ],
)
def test_a_run_that_fell_is_said_to_and_a_tie_goes_to_the_latest(stored, capsys, source, validations, notice):
    set_validations(*validations)
    shutil.copytree("grpo/checkpoints/step_000002", "grpo/checkpoints/step_000001")
    assert main(["export", source, "out"]) == 0
    printed = capsys.readouterr()
    assert source != "grpo" or "Exported step 2," in printed.out
    assert notice in printed.err
    assert printed.err.count("note:") == bool(notice)


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda *_: signal.raise_signal(signal.SIGTERM), 143),
        slow_case(lambda *_: signal.raise_signal(signal.SIGHUP), 129),
        slow_case(lambda *_: signal.default_int_handler(signal.SIGINT, None), 130),
        slow_case(fill_the_disk, 1),
    ],
    ids=["SIGTERM", "SIGHUP", "Ctrl-C", "a full disk"],
)
@pytest.mark.usefixtures("heeding_hang_ups")
def test_a_command_that_is_stopped_leaves_no_part_of_its_files(stored, monkeypatch, stop, status):
    monkeypatch.setattr(SafetensorsWriter, "write", stop)
    monkeypatch.setattr("fastragen.run.files.flush", stop)
    before = sorted(Path().rglob("*"))
    assert main(["export", "grpo", "out"]) == status
    assert main(["eval", "grpo/config.yaml", "model.name=grpo/checkpoints/step_000002"]) == status
    assert main(["report", "grpo"]) == (2 if stop is fill_the_disk else status)
    assert sorted(Path().rglob("*")) == before


@pytest.mark.slow
def test_in_bf16_an_export_and_an_evaluation_have_the_weights_that_the_engine_was_sent(
    make_config, tmp_path, monkeypatch
):
    folder = save_model(tmp_path / "m", random_model().bfloat16())
    trainer = make_trainer(
        make_config(model={"name": folder}, lora={"rank": 2, "export": "merged"}, train={"lr": 1e-5})
    )
    trainer.run()
    sent = dict(plain_weights(trainer.parts.policy.decoder.model, torch.device("cpu"), torch.bfloat16))
    run = tmp_path / "run"
    for source in (run, run / "model"):
        exported = export(source, tmp_path / "out" / source.name, "--dtype", "bfloat16")
        torch.testing.assert_close(exported.state_dict(), sent, rtol=0, atol=0)

    played, play = {}, Driver.play

    def watching(driver, *arguments):
        with driver.engine.loaded():
            played.update(driver.engine.decoder.model.state_dict())
            return play(driver, *arguments)

    monkeypatch.setattr(Driver, "play", watching)
    assert main(["eval", str(run / "config.yaml"), f"model.name={run / 'model'}", "model.dtype=bfloat16"]) == 0
    torch.testing.assert_close(played, sent, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "options", "lora", "is_nested"),
    [
        slow_case("idefics3", {"do_image_splitting": False}, {"rank": 2}, False),
        exhaustive_case("idefics3", {"size": {"longest_edge": 16}}, {}, True),
        exhaustive_case("qwen2_5_vl", {"max_pixels": 256}, {"rank": 2}, False),
        exhaustive_case("qwen3_vl", {"max_pixels": 256}, {}, True),
    ],
)
def test_the_processors_options_stay_with_the_model(make_config, tmp_path, family, options, lora, is_nested):
    folder = Path(save_vision_model(tmp_path / "m", family))
    if is_nested:  # as transformers 5 saves a processor
        whole = folder / "processor_config.json"
        images = {"image_processor": json.loads((folder / "preprocessor_config.json").read_text())}
        whole.write_text(json.dumps((json.loads(whole.read_text()) if whole.exists() else {}) | images))
        (folder / "preprocessor_config.json").unlink()

    def config(model, name, **changes):
        rollout = {"prompts": 1, "group_size": 2, "max_turns": 1}
        settings = {"env": {"name": "tests.support.vision:Gallery"}, "rollout": rollout, "train": {"steps": 1}}
        return make_config(model={"name": str(model)}, output_dir=str(tmp_path / name), **settings | changes)

    def image_tokens(model, **options):
        reference = Reference(model, **options)
        placeholder = reference.model.config.image_token_id
        text = reference.tokenizer.convert_ids_to_tokens(placeholder)
        return int((reference.inputs(text, [noise(0, 32, 16)])["input_ids"] == placeholder).sum())

    expected = image_tokens(folder, **options)
    assert expected < image_tokens(folder)
    train(config(folder, "run", vision={"processor": options}, lora=lora))
    for number, source in enumerate(("model", "checkpoints/step_000001")):
        assert main(["export", str(tmp_path / "run" / source), str(tmp_path / f"own{number}")]) == 0
        assert main(["export", str(tmp_path / f"own{number}"), str(tmp_path / f"whole{number}"), "--merged"]) == 0
        assert image_tokens(tmp_path / f"whole{number}") == expected
        train(config(tmp_path / "run" / source, f"next{number}"))
        first_image = read_lines(tmp_path / f"next{number}/rollouts/train_000001.jsonl")[0]["images"][0]
        assert first_image["count"] == image_tokens(tmp_path / f"next{number}/model") == expected
    for original in folder.glob("*processor_config.json"):  # as an earlier release left a run's model
        shutil.copy(original, tmp_path / "run/model")
    assert main(["export", str(tmp_path / "run/model"), str(tmp_path / "again"), "--merged"]) == 0
    assert image_tokens(tmp_path / "again") == expected


@pytest.mark.slow
def test_the_chat_template_and_its_variables_stay_with_the_model(make_config, tmp_path):
    folder = Path(save_vision_model(tmp_path / "m", "idefics3"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's own"}))
    (tmp_path / "own.jinja").write_text("{{ motto }}{{ '!' if loud is false }}" + template_with("<image>"))
    model = {"name": str(folder), "chat_template": str(tmp_path / "own.jinja")}
    variables = {"motto": 'it\'s "{{ so }}"\n', "loud": False}
    train(make_config(model=model, rollout={"template": variables}, train={"steps": 1}))
    assert main(["export", str(tmp_path / "run/checkpoints/step_000001"), str(tmp_path / "out")]) == 0
    chat = [{"role": "user", "content": "Hi"}]
    for exported in (tmp_path / "run/model", tmp_path / "out"):
        tokenizer = AutoTokenizer.from_pretrained(exported)
        assert Idefics3Processor.get_processor_dict(exported)[0]["chat_template"] == tokenizer.chat_template
        assert tokenizer.apply_chat_template(chat, tokenize=False).startswith('it\'s "{{ so }}"\n!<|im_start|>user')
        assert tokenizer.apply_chat_template(chat, tokenize=False, motto="a", loud=True).startswith("a<|im_start|>")
