"""Training a language model that has a vision tower beside it."""

from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from fastragen.cli.program import main
from fastragen.errors import UserError
from fastragen.model.io.loading import Pretrained
from fastragen.startup.trained import load_trained
from fastragen_kernels.tree.forest import Target
from tests.support.helpers import assert_near
from tests.support.published import (
    ALL_COMPOSITES,
    PROCESSOR,
    TOKENS,
    assert_same_bits,
    config_of,
    from_pretrained,
    is_text,
    publish,
    store,
    tensors_of,
)
from tests.support.reference import sequence_logprobs
from tests.support.tiers import tiered
from tests.support.training import make_trainer
from tests.support.vision import save_vision_model

TARGET = Target(list(range(20, 40)), range(5, 20))
each_composite = pytest.mark.parametrize("model_type", tiered(ALL_COMPOSITES, quick=["qwen3_5"], slow=["gemma4"]))


def scores(model):
    return sequence_logprobs(model, TARGET.tokens, TARGET.scored)[0]


def run_one_step(make_config, folder, dtype="float32", **changes):
    """Return the trainer, and the trained policy's scores."""
    rollout = {"prompts": 2, "group_size": 2, "max_turns": 1}
    settings = {"rollout": rollout, "train": {"steps": 1, "lr": 1e-2}, "filter": {"strategy": "none"}}
    trainer = make_trainer(make_config(model={"name": folder, "dtype": dtype}, **settings | changes))
    try:
        (row,) = trainer.run()
        assert row["train/updates"] and row["rollout/logprob_gap"] < (1e-3 if dtype == "float32" else 0.2)
        return trainer, trainer.parts.policy.logprobs([TARGET])
    finally:
        trainer.world.disconnect()


def assert_came_back_whole(exported, source):
    before, after = tensors_of(source), tensors_of(exported)
    assert {key: t.shape for key, t in after.items()} == {key: t.shape for key, t in before.items()}
    untrained = [key for key in before if not is_text(key)]
    assert len(untrained) > 5
    assert_same_bits([after[key] for key in untrained], [before[key] for key in untrained])
    assert config_of(exported)["architectures"] == config_of(source)["architectures"]
    assert {name: Path(exported, name).read_text() for name in PROCESSOR} == PROCESSOR


@each_composite
def test_ppo_trains_the_language_model_and_exports_all(model_type, make_config, tmp_path, monkeypatch):
    gathered, gather = set(), FSDPParam.to_unsharded
    monkeypatch.setattr(FSDPParam, "to_unsharded", lambda own: gathered.add(own._param_fqn) or gather(own))
    folder = publish(tmp_path / "m", model_type)
    ppo = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "parallel": {"cpu_offload": True}}
    trainer, policy = run_one_step(make_config, folder, **ppo)

    text = {name for name, _ in from_pretrained(folder).named_parameters() if is_text(name)}
    state = trainer.learner.state()
    assert state["optimizer"].keys() == text
    assert state["critic"]["optimizer"].keys() == text | {"lm_head.weight", "lm_head.bias"}
    assert trainer.plan.shape.whole.trained == sum(weight.numel() for weight in state["model"].values())
    assert gathered and all(map(is_text, gathered))
    assert_near(scores(from_pretrained(tmp_path / "run/model")), policy, 1e-5)
    assert (policy - scores(from_pretrained(folder))).abs().max() > 0.05
    assert_came_back_whole(tmp_path / "run/model", folder)

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "narrow"), "--dtype", "bfloat16"]) == 0
    assert_came_back_whole(tmp_path / "narrow", folder)
    narrowed = {key: t.bfloat16() if is_text(key) else t for key, t in tensors_of(tmp_path / "run/model").items()}
    assert_same_bits(tensors_of(tmp_path / "narrow"), narrowed)


def test_in_bf16_a_tower_is_held_narrow_and_exported_unrounded(make_config, tmp_path):
    folder = publish(tmp_path / "m", "idefics3")
    store(folder, {key: 1.001 * tensor.float() for key, tensor in tensors_of(folder).items()})
    trainer, _ = run_one_step(make_config, folder, dtype="bfloat16")
    stored = from_pretrained(folder)
    towers = {name: p for name, p in trainer.parts.policy.decoder.model.named_parameters() if not is_text(name)}
    assert_same_bits(towers, {name: p.bfloat16() for name, p in stored.named_parameters() if not is_text(name)})
    assert_came_back_whole(tmp_path / "run/model", folder)


@each_composite
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_lora_goes_on_the_language_model_and_loads_on_the_whole(model_type, make_config, tmp_path, monkeypatch):
    folder = publish(tmp_path / "m", model_type)
    # Gemma's towers have layers of these names too.
    targets = ["q_proj", "v_proj"] if model_type.startswith("gemma") else None
    _, policy = run_one_step(make_config, folder, lora={"rank": 2, "targets": targets})
    adapter = tmp_path / "run/model"
    assert all(map(is_text, tensors_of(adapter)))
    assert (policy - scores(from_pretrained(folder))).abs().max() > 0.05
    assert_near(scores(PeftModel.from_pretrained(from_pretrained(folder), adapter)), policy, 1e-5)
    found = (AutoPeftModelForCausalLM if targets else AutoPeftModel).from_pretrained(adapter, dtype=torch.float32)
    assert [type(found.get_base_model()).__name__] == config_of(folder)["architectures"]

    monkeypatch.setattr(Pretrained, "load", lambda _: pytest.fail("the whole model was loaded"))
    for number, source in enumerate((adapter, tmp_path / "run/checkpoints/step_000001")):
        merged = tmp_path / f"merged{number}"
        assert main(["export", str(source), str(merged), "--merged"]) == 0
        assert_came_back_whole(merged, folder)
        assert_near(scores(from_pretrained(merged)), policy, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"use_dora": True}, {"use_rslora": True}, {"modules_to_save": ["lm_head"]}])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_adapters_that_are_not_plain_lora_merge_as_peft_computes_them(settings, tmp_path):
    folder = publish(tmp_path / "m", "gemma3")  # its head is tied
    model = get_peft_model(from_pretrained(folder), LoraConfig(r=4, target_modules=["up_proj"], **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert main(["export", str(tmp_path / "adapter"), str(tmp_path / "merged"), "--merged"]) == 0
    for merged in (from_pretrained(tmp_path / "merged"), load_trained(str(tmp_path / "adapter"))[0]):
        assert_near(merged(TOKENS).logits, model(TOKENS).logits, 1e-5)


@pytest.mark.slow
def test_a_model_without_its_towers_weights_is_not_shown_images(make_config, tmp_path):
    folder = save_vision_model(tmp_path / "m", "idefics3")
    store(folder, {key: tensor.clone() for key, tensor in tensors_of(folder).items() if is_text(key)})
    with pytest.raises(UserError, match="so it cannot be shown images"):
        run_one_step(make_config, folder, env={"name": "tests.support.vision:Gallery"})
