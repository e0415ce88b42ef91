import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from fastragen.errors import UserError
from fastragen.model.lora import rounded_without_bias
from fastragen_kernels.tree.forest import Target
from tests.support.helpers import assert_near
from tests.support.reference import sequence_logprobs
from tests.support.synthetic import random_model, save_model
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import make_trainer, train

TARGET = Target(list(range(20, 40)), range(5, 20))


def scores(model):
    return sequence_logprobs(model, TARGET.tokens, TARGET.scored)[0]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("model_type", "export"),
    [
        ("qwen2", "adapter"),
        exhaustive_case("qwen2", "merged"),
        slow_case("gpt2", "merged"),
        slow_case("qwen3_moe", "adapter"),
    ],
)
def test_the_engine_and_the_export_have_the_adapter_once_and_the_reference_has_none(
    make_config, tmp_path, monkeypatch, sharded, model_type, export
):
    monkeypatch.chdir(tmp_path)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if "moe" in model_type else {}
    base = random_model(model_type, tie_word_embeddings=True, **experts)
    trainer = make_trainer(
        make_config(
            model={"name": save_model("base", base)},
            lora={"rank": 4, "export": export},
            algorithm={"kl_coef": 0.1},
            train={"steps": 3, "activation_checkpointing": True},
            parallel={"cpu_offload": sharded},
        )
    )
    try:
        rows = trainer.run()
        reference, policy = trainer.parts.reference.logprobs([TARGET]), trainer.parts.policy.logprobs([TARGET])
    finally:
        trainer.world.disconnect()
    assert all(row["train/updates"] and row["rollout/logprob_gap"] < 1e-3 for row in rows)
    assert rows[0]["train/kl"] < 1e-9 < 1e-3 < rows[-1]["train/kl"]
    assert all(".lora_" in name for name in trainer.learner.state()["model"])
    assert_near(reference, scores(base), 1e-5)
    assert (policy - reference).abs().max() > 0.05

    monkeypatch.chdir(tmp_path / "run")
    assert (tmp_path / "run/model/adapter_config.json").exists() == (export == "adapter")
    for loader in (AutoModelForCausalLM, *[AutoPeftModelForCausalLM] * (export == "adapter")):
        assert_near(scores(loader.from_pretrained("model")), policy, 1e-5)


def test_in_bf16_the_base_is_held_narrow_and_exported_unrounded(make_config, tiny_model, tmp_path):
    lora = {"rank": 4, "targets": ["q_proj", "v_proj"], "export": "merged"}
    trainer = make_trainer(make_config(model={"dtype": "bfloat16"}, lora=lora, algorithm={"name": "ppo"}))
    try:
        assert all(row["train/updates"] and row["critic/updates"] for row in trainer.run())
    finally:
        trainer.world.disconnect()
    for scorer in (trainer.parts.policy, trainer.parts.critic):
        kinds = {(p.requires_grad, p.dtype) for p in scorer.decoder.model.parameters()}
        assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    before, after = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (tiny_model, tmp_path / "run/model"))
    changed = {name.split(".", 4)[-1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj.weight", "v_proj.weight"}


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["query"], "does not fit"),
        (["q_proj", "vproj"], "has no such layer"),
        (["lm_head"], "other than the head"),
        (["embed_tokens"], "only linear layers"),
    ],
)
@pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings")
def test_targets_that_cannot_be_adapted(make_config, targets, message):
    with pytest.raises(UserError, match=message):
        train(make_config(lora={"rank": 2, "targets": targets}))


def test_a_change_far_under_the_precision_of_bf16_survives_on_average():
    torch.manual_seed(0)
    start = (0.1 * torch.randn(256, 256)).bfloat16().float()
    change = 1e-5 * torch.randn(256, 1) * torch.randn(256)

    def share_kept(rounded):
        return ((rounded - start) * change).sum() / change.square().sum()

    rounded = rounded_without_bias(start + change, torch.bfloat16)
    assert share_kept((start + change).bfloat16()) < 0.3
    assert share_kept(rounded) == pytest.approx(1, abs=0.1)
    assert ((rounded - start - change).abs() <= (start + change).abs() / 128).all()
    assert torch.equal(rounded, rounded_without_bias((start + change).T.contiguous().T, torch.bfloat16))
    assert torch.equal(rounded_without_bias(start.clone(), torch.bfloat16), start)


def test_without_peft_the_error_names_the_extra(make_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UserError, match="`lora` extra: run `pip install peft`"):
        train(make_config(lora={"rank": 2}))
