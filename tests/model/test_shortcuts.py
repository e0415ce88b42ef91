"""Each way of saving work is in use, and gives the plain computation's values and gradients."""

import pytest
import torch

from fastragen.model import cpu_linear
from fastragen.model.decoder import Decoder
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from fastragen_kernels.tree.forest import Target
from tests.support.families import make_model
from tests.support.generation import PROMPT, check_that_nothing_cached_survives_a_change_of_weights
from tests.support.scoring import check_against_plain_scoring
from tests.support.synthetic import random_model
from tests.support.training import train


def test_the_last_mlp_runs_at_scored_positions_only():
    model, rows = random_model(), []
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    Scorer(decoder_for(model), 100).logprobs([Target(PROMPT, [5, 18, 19])])
    assert rows == [19, 3]


@pytest.fixture
def through_onednn(monkeypatch):
    if not cpu_linear._is_available():
        pytest.skip("oneDNN is used on x86 only")
    weights, product = [], cpu_linear._product
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(cpu_linear, "_product", lambda *given: weights.append(given[1].is_mkldnn) or product(*given))
    return weights


@pytest.mark.parametrize("model_type", ["qwen2", "phi", "qwen3_moe"])
def test_onednn_in_values_and_gradients(model_type, through_onednn):
    model = make_model(model_type)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at 0
            torch.nn.init.normal_(parameter, std=0.2)
    decoder_for(model)  # the probe also tries a pass with frozen weights
    through_onednn.clear()
    check_against_plain_scoring(model, [30, 1000])
    assert set(through_onednn) == {False}
    assert not any("forward" in vars(module) for module in model.modules())


def test_repacked_weights_last_for_one_rollout(through_onednn):
    decoder_for(random_model())  # the probe also tries passes with weights that are not frozen
    through_onednn.clear()
    check_that_nothing_cached_survives_a_change_of_weights()
    assert set(through_onednn) == {True}


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"parallel": {"cpu_offload": True}}, {"lora": {"rank": 4}}], ids=["FSDP", "LoRA"])
def test_onednn_in_training(changes, through_onednn, make_config, tmp_path, monkeypatch):
    settings = changes | {"train": {"activation_checkpointing": True}}
    fast = train(make_config(**settings))
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 2**40)
    plain = train(make_config(**settings, output_dir=str(tmp_path / "plain")))
    assert through_onednn
    for key in ("train/grad_norm", "train/entropy"):
        assert [row[key] for row in fast] == pytest.approx([row[key] for row in plain], rel=1e-4)


def test_the_logged_tokens_are_those_that_ran(make_config, monkeypatch):
    ran, forward = [], Decoder.hidden_states
    monkeypatch.setattr(Decoder, "hidden_states", lambda *given: ran.append(len(given[1][0])) or forward(*given))
    (row,) = train(make_config(train={"steps": 1}, collapse={"every": 1}))
    assert sum(value for key, value in row.items() if key.endswith("_computed")) == sum(ran)
    assert all(
        row[f"tokens/{n}_represented"] > 1.5 * row[f"tokens/{n}_computed"] for n in ("rollout", "collapse", "update")
    )
    assert 0 < row["time/generation"] + row["time/environment"] + row["time/sync"] < row["time/rollout"]
