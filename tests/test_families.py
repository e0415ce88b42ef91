"""Today's architectures through the whole loop. tests/model has their values and gradients."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig

from fastragen.engines.native import sampling
from tests.support.families import TODAYS, WHOLE_LOOP, make_model
from tests.support.helpers import read_lines
from tests.support.jobs import run
from tests.support.synthetic import save_model
from tests.support.tiers import tiered
from tests.support.training import train

PHASES = "rollout", "update", "collapse"


def sample_alike(logits, rows, uniforms, _):
    """Draw the same tokens from any model. Some replies of a group begin alike."""
    tokens = (260 + 6 * uniforms).long()
    return tokens, logits.log_softmax(1)[rows, tokens]


@pytest.fixture
def tokens_computed(make_config, tmp_path, monkeypatch):
    """Three turns, with more episodes than run at once, and forests that take several passes."""
    monkeypatch.setattr(sampling, "sample", sample_alike)

    def count(family):
        config = make_config(
            model={"name": save_model(tmp_path / family, make_model(family))},
            env={"prompt_words": 100},
            rollout={"group_size": 6, "max_turns": 3, "max_tokens": 12, "think_budget": 8, "max_active": 8},
            train={"steps": 1, "token_budget": 400},
            collapse={"every": 1},
            output_dir=str(tmp_path / f"{family}-run"),
        )
        (row,) = train(config)
        assert row["rollout/logprob_gap"] < 1e-4
        return [[row[f"tokens/{phase}_{kind}"] for phase in PHASES] for kind in ("computed", "represented")]

    return count


@pytest.mark.parametrize("family", tiered(TODAYS, slow=["qwen3_5", "gemma4"]))
def test_each_phase_computes_about_as_many_tokens_as_llama(family, tokens_computed):
    (computed, represented), (llamas, same_episodes) = tokens_computed(family), tokens_computed("llama")
    assert represented == same_episodes
    assert all(0 < own <= 1.2 * llama for own, llama in zip(computed, llamas, strict=True))


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("method", [{"lora": {"rank": 4}}, {"algorithm": {"name": "ppo"}}], ids=["LoRA", "PPO"])
@pytest.mark.parametrize("family", tiered(WHOLE_LOOP, slow=["qwen3_5_moe"]))
def test_two_ranks_train_resume_and_export_what_one_process_trains(family, method, make_config, tmp_path):
    original = make_model(family)
    folder = save_model(tmp_path / "model", original)

    def config(name, steps):
        return make_config(
            model={"name": folder},
            rollout={"prompts": 2},
            train={"steps": steps, "lr": 1e-4, "token_budget": 64, "activation_checkpointing": name == "ranks"},
            checkpoint={"every": 1},
            collapse={"every": 1},
            output_dir=str(tmp_path / name),
            **method,
        )

    def exported(name):
        if "lora" in method:
            model = PeftModel.from_pretrained(type(original).from_pretrained(folder), tmp_path / name / "model")
        else:
            assert AutoConfig.from_pretrained(tmp_path / name / "model").architectures == [type(original).__name__]
            model = type(original).from_pretrained(tmp_path / name / "model")
        return logits_of(model)

    expected_rows = train(config("alone", 2))
    run(config("ranks", 1), ranks=2)
    run(config("ranks", 2), "--resume", ranks=2)
    rows = read_lines(tmp_path / "ranks/metrics.jsonl")
    for key in ("train/grad_norm", "train/entropy", "train/reward", "collapse_first_turn_sample/mi_estimate"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected_rows], rel=1e-3, abs=1e-5)
    assert all(row["train/grad_norm"] > 0 and row["rollout/logprob_gap"] < 1e-4 for row in rows)
    learned = exported("alone") - logits_of(original)
    assert (exported("ranks") - exported("alone")).norm() < 0.05 * learned.norm()


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.arange(10, 40)[None], use_cache=False).logits
