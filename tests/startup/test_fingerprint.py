"""A starting model that has been replaced is refused wherever it would be read again, and a copy of it is not."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fastragen
from fastragen.cli.program import main
from fastragen.errors import UserError
from fastragen.model.io.loading import Pretrained
from fastragen.startup import fingerprint
from fastragen.startup.fingerprint import Fingerprint
from tests.support.jobs import run
from tests.support.synthetic import Lottery, random_model, save_model
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.vision import save_vision_model

WEIGHT = "model.layers.1.mlp.up_proj.weight"
REFUSAL = "is not the model that"


@pytest.fixture
def start(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "start")


def nudge(folder, key=WEIGHT):
    """Change the last number of one tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors[key].view(-1)[-1] += 1e-3
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def set_in(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (nudge, WEIGHT),
        (lambda folder: set_in(folder / "config.json", rms_norm_eps=0.1), "config.json"),
        (lambda folder: set_in(folder / "tokenizer_config.json", eos_token="a"), "tokenizer_config.json"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "chat_template.jinja"),
    ],
)
def test_what_has_changed_is_named(start, tmp_path, change, part):
    Fingerprint.of(Pretrained(str(start))).save(tmp_path)
    change(start)
    with pytest.raises(UserError, match=f"its {part} has changed"):
        Fingerprint.read(tmp_path).check(Pretrained(str(start)), tmp_path)


def test_a_model_that_is_saved_again_wider_and_in_shards_is_the_same(tmp_path):
    first, second = save_model(tmp_path / "first", random_model().bfloat16()), tmp_path / "second"
    AutoModelForCausalLM.from_pretrained(first, dtype=torch.float32).save_pretrained(second, max_shard_size="20KB")
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("model.*", "config.json"), dirs_exist_ok=True)
    before, after = (Fingerprint.of(Pretrained(str(folder))) for folder in (first, second))
    assert (before.tensors, before.files) == (after.tensors, after.files)


def test_of_a_large_tensor_only_a_sample_is_read_with_both_of_its_ends():
    huge = torch.zeros(()).expand(10**12)
    assert fingerprint._tensor_checksum(huge, 2**14) != fingerprint._tensor_checksum(huge[1:], 2**14)
    tensors = torch.zeros(3, 1000)
    tensors[1, 0] = tensors[2, -1] = 1
    assert len({fingerprint._tensor_checksum(tensor, 64) for tensor in tensors}) == 3


def test_a_hub_name_whose_revision_has_moved_is_refused_with_the_old_one(start, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--owner--model"
    (repository / "refs").mkdir(parents=True)

    def publish(revision):
        shutil.copytree(start, repository / "snapshots" / revision)
        (repository / "refs/main").write_text(revision)
        return Pretrained("owner/model")

    recorded = Fingerprint.of(publish("a" * 40))
    (start / "README.md").write_text("A better model card.")
    recorded.check(publish("b" * 40), tmp_path)
    nudge(start)
    with pytest.raises(UserError, match=f"hf download owner/model --revision {'a' * 40}"):
        recorded.check(publish("c" * 40), tmp_path)


@pytest.mark.slow
def test_a_lora_run_whose_warm_start_was_extended(make_config, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warm = make_config(env={"name": "frozen_lake"}, output_dir="warm", train={"steps": 1, "mini_batch": 2})
    fastragen.sft(warm)
    fastragen.train(make_config(model={"name": "warm/model"}, lora={"rank": 2}, output_dir="run", train={"steps": 1}))
    assert main(["export", "run", "adapter"]) == 0
    assert main(["export", "run", "before", "--merged"]) == 0
    fastragen.sft(warm, resume=True, overrides={"train.steps": 2})

    resume = ["train", "run/config.yaml", "--resume", "train.steps=2"]
    commands = [resume, [*resume, "model.name=warm/checkpoints/step_000002"], ["export", "run", "out"]]
    for model in ("run/model", "run/checkpoints/step_000001", "adapter"):
        commands += [
            ["export", model, "out", "--merged"],
            ["eval", "run/config.yaml", f"model.name={model}"],
            ["diagnose", "run/rollouts", f"--model={model}"],
            ["train", "run/config.yaml", f"model.name={model}", "output_dir=next"],
        ]
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for command in commands:
        assert main(command) == 2, command
        assert REFUSAL in capsys.readouterr().err, command
    assert files == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    assert main(["export", "warm/checkpoints/step_000001", "restored"]) == 0
    set_in(Path("adapter/adapter_config.json"), base_model_name_or_path="restored")
    assert main(["export", "adapter", "after", "--merged"]) == 0
    torch.testing.assert_close(load_file("after/model.safetensors"), load_file("before/model.safetensors"))
    assert main([*resume, "model.name=restored"]) == 0


@pytest.mark.slow
def test_a_run_of_all_weights_is_refused_only_for_what_it_reads_again(make_config, tmp_path, capsys):
    start = Path(save_vision_model(tmp_path / "start", "idefics3"))
    fastragen.train(make_config(model={"name": str(start)}, train={"steps": 1}))
    resume = ["train", str(tmp_path / "run/config.yaml"), "--resume", "train.steps=2"]
    nudge(start, "model.text_model.norm.weight")
    assert main([*resume, "algorithm.kl_coef=0.1"]) == 2
    assert main(resume) == main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    nudge(start, "model.vision_model.post_layernorm.weight")
    assert main(resume) == main(["export", str(tmp_path / "run"), str(tmp_path / "other")]) == 2
    assert capsys.readouterr().err.count(REFUSAL) == 3


@pytest.mark.parametrize("ranks", [slow_case(1), exhaustive_case(2)])
def test_a_model_that_is_replaced_during_the_run_leaves_a_checkpoint_and_no_wrong_export(make_config, start, ranks):
    env = {"name": "tests.startup.test_fingerprint:Meddler", "folder": str(start)}
    config = make_config(model={"name": str(start)}, env=env, lora={"rank": 2}, checkpoint={"every": 0})
    assert REFUSAL in run(config, ranks=ranks, status=2)
    assert [path.name for path in Path(config.output_dir).glob("checkpoints/*")] == ["step_000002"]
    assert not list(Path(config.output_dir).glob("model*"))


class Meddler(Lottery):
    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def step(self, action):
        (self.folder / "chat_template.jinja").write_text("another")
        return super().step(action)
