"""ba9744c's runs of composite models still open. generate_composites.py wrote them."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from fastragen.cli.program import main
from fastragen.distributed.world import World
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.tensor_files import TensorFiles
from tests.release.test_stored_files import checkpoint_tensors
from tests.support.helpers import assert_near
from tests.support.published import TOKENS, assert_same_bits, config_of, from_pretrained, is_text, tensors_of
from tests.support.tiers import slow_case

pytestmark = [pytest.mark.usefixtures("model_type"), pytest.mark.filterwarnings("error:Found missing adapter keys")]
each_run = pytest.mark.parametrize("run", ["grpo", "ppo_lora"])


@pytest.fixture(params=["qwen3_5", slow_case("gemma3")])
def model_type(request, tmp_path, monkeypatch):
    stored = Path(__file__).parent / "ba9744c/composite" / request.param
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "release"))
    return request.param


def logits_as_released(run):
    """Of the run's final model, on the class that the release built."""
    model = AutoModelForCausalLM.from_pretrained("grpo/model" if run == "grpo" else "model", dtype=torch.float32)
    logits = (model if run == "grpo" else PeftModel.from_pretrained(model, "ppo_lora/model"))(TOKENS).logits
    assert (logits - from_pretrained("model")(TOKENS).logits).abs().max() > 1e-3 * logits.abs().max()
    return logits


@each_run
def test_a_run_resumes_with_all_that_it_had_trained(run, model_type):
    before = checkpoint_tensors(f"{run}/checkpoints/step_000002")
    frozen = ["train.lr=0", "critic.lr=0"] if run == "ppo_lora" else ["train.lr=0"]
    assert main(["train", f"{run}/config.yaml", "train.steps=3", *frozen, "--resume"]) == 0
    after = checkpoint_tensors(f"{run}/checkpoints/step_000003")
    for old, new in [(before, after), (before["critic"], after["critic"])] if run == "ppo_lora" else [(before, after)]:
        prefix = "model.language_model." if model_type == "qwen3_5" else "model."
        names = {name: name.replace("model.", prefix, 1) for name in old["model"] if is_text(name)}
        assert_same_bits(new["model"], {now: old["model"][then] for then, now in names.items()})
        for then, now in names.items():
            assert new["optimizer"][now]["step"] == old["optimizer"][then]["step"] + 1 == 3
            assert (new["optimizer"][now]["exp_avg_sq"] >= 0.998 * old["optimizer"][then]["exp_avg_sq"]).all()


@pytest.mark.parametrize(
    "source", ["grpo/checkpoints/step_000002", "ppo_lora/checkpoints/step_000002", "ppo_lora/model"]
)
def test_it_is_exported_as_the_class_that_it_came_as(source):
    run = source.partition("/")[0]
    assert main(["export", source, "whole", "--merged"]) == 0
    assert config_of("whole")["architectures"] == config_of("model")["architectures"]
    before, after = tensors_of("model"), tensors_of("whole")
    assert after.keys() == before.keys()
    assert_same_bits(*({key: t for key, t in each.items() if not is_text(key)} for each in (after, before)))
    assert_near(from_pretrained("whole")(TOKENS).logits, logits_as_released(run), 1e-5)
    if run == "ppo_lora":
        assert main(["export", source, "adapter", "--adapter"]) == 0
        adapted = PeftModel.from_pretrained(from_pretrained("model"), "adapter")
        assert_near(adapted(TOKENS).logits, logits_as_released(run), 1e-5)


def test_a_final_model_stays_as_it_was_stored():
    assert main(["export", "grpo/model", "copy"]) == 0
    assert_same_bits(tensors_of("copy"), tensors_of("grpo/model"))
    assert config_of("copy")["model_type"] == config_of("grpo/model")["model_type"]


@pytest.mark.parametrize("model_type", ["gemma3"], indirect=True)
def test_a_tower_that_did_train_is_not_dropped(capsys):
    """Gemma 3n's projectors take part in a pass on text, so weight decay moves them."""
    path = Path("grpo/checkpoints/step_000002")
    tensors, name = checkpoint_tensors(path), "model.multi_modal_projector.mm_soft_emb_norm.weight"
    tensors["model"][name] += 0.5
    tensors["optimizer"][name]["step"] += 2
    progress = (path / "progress.json").read_text()
    shutil.rmtree(path)
    Checkpoints(Path("grpo"), World()).save(2, TensorFiles(tensors, World()), progress)
    assert main(["train", "grpo/config.yaml", "train.steps=3", "--resume"]) == 2
    assert f"start a new run with model.name={path}" in capsys.readouterr().err
    assert main(["export", str(path), "whole"]) == 0
    assert_same_bits(from_pretrained("whole").get_parameter(name), tensors["model"][name])
