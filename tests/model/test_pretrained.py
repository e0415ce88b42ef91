"""Reading a stored model and writing it back, against transformers and safetensors."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fastragen.cli.program import main
from fastragen.errors import ModelError
from fastragen.model.hf.architecture import read_model_config
from fastragen.model.io import saving
from fastragen.model.io.loading import Pretrained, load_model
from fastragen.model.io.saving import save_model
from tests.support.families import TEXT
from tests.support.published import (
    ALL_COMPOSITES,
    TOKENS,
    assert_same_bits,
    config_of,
    configure,
    everything_in,
    from_pretrained,
    is_text,
    publish,
    publish_fp8,
    publish_mxfp4,
    store,
    tensors_of,
)
from tests.support.tiers import tiered
from tests.support.training import train


def assert_reads_as_transformers_does(folder):
    expected, source = from_pretrained(folder), Pretrained(str(folder))
    model = source.load()
    assert type(model) is type(expected)
    assert_same_bits(everything_in(model), everything_in(expected))
    assert model.generation_config == expected.generation_config
    for name, parameter in expected.named_parameters():
        for rows in (slice(1, 3), slice(1000, 2000)) if parameter.ndim else ():
            assert torch.equal(source.read(name, rows).float(), parameter[rows]), name


def assert_writes_what_it_is_given(folder, copy):
    """Doubling every trained weight must double just the language model's tensors, wherever the files have them."""
    source = Pretrained(str(folder))
    trained = {name: 2 * parameter for name, parameter in source.load().named_parameters() if parameter.requires_grad}
    save_model(source, trained.items(), copy)
    fixed = ("layer_scalar", "e_score_correction_bias", "z_L_init")  # these architectures do not train them
    expected = {
        key: 2 * tensor.float() if is_text(key) and not key.endswith(fixed) else tensor
        for key, tensor in tensors_of(folder).items()
    }
    assert_same_bits(tensors_of(copy), expected)
    assert all(config_of(copy)[key] == config_of(folder)[key] for key in ("architectures", "model_type"))


FAMILIES = [*TEXT, *ALL_COMPOSITES, "hrm_text"]  # the last splits one stored tensor into several


@pytest.mark.parametrize("model_type", tiered(FAMILIES, quick=["qwen2", "mixtral", "gemma4"], slow=FAMILIES))
def test_every_family_is_read_and_written_in_its_published_form(model_type, tmp_path):
    folder = publish(tmp_path / "m", model_type)
    assert_reads_as_transformers_does(folder)
    assert_writes_what_it_is_given(folder, tmp_path / "copy")


def test_a_change_to_one_part_of_a_stored_tensor_keeps_its_other_parts(tmp_path):
    folder = publish(tmp_path / "m", "hrm_text")
    expected = dict(from_pretrained(folder).named_parameters())
    changed = {name: 2 * weight for name, weight in expected.items() if "q_proj" in name}
    assert changed and changed.keys().isdisjoint(tensors_of(folder))
    save_model(Pretrained(folder), changed.items(), tmp_path / "copy")
    assert_same_bits(dict(from_pretrained(tmp_path / "copy").named_parameters()), expected | changed)


HEAD, EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"
FORMS = {
    "the body alone": lambda stored: {key.removeprefix("model."): t for key, t in stored.items()},
    "a tied head too": lambda stored: stored | {HEAD: stored[EMBEDDINGS].clone()},
    "the head alone": lambda stored: {HEAD if key == EMBEDDINGS else key: t for key, t in stored.items()},
    "a head that is not tied after all": lambda stored: stored | {HEAD: -stored[EMBEDDINGS]},
}


@pytest.mark.parametrize("form", FORMS)
def test_other_names_are_read_and_kept(form, tmp_path):
    folder = publish(tmp_path / "m", "qwen2")
    store(folder, FORMS[form](tensors_of(folder)))
    assert_reads_as_transformers_does(folder)
    assert_writes_what_it_is_given(folder, tmp_path / "copy")


def test_experts_that_are_published_stacked_stay_stacked(tmp_path):
    folder = publish(tmp_path / "m", "qwen3_5_moe")
    from_pretrained(folder).bfloat16().save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors_of(tmp_path / "stacked")
    assert_reads_as_transformers_does(tmp_path / "stacked")
    assert_writes_what_it_is_given(tmp_path / "stacked", tmp_path / "copy")


def test_several_files_are_read_and_written(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 20_000)
    from_pretrained(publish(tmp_path / "m", "mixtral")).save_pretrained(tmp_path / "split", max_shard_size=20_000)
    assert_reads_as_transformers_does(tmp_path / "split")
    assert_writes_what_it_is_given(tmp_path / "split", tmp_path / "copy")
    assert len(list((tmp_path / "copy").glob("*.safetensors"))) > 5
    assert_reads_as_transformers_does(tmp_path / "copy")


def test_pickled_weights_and_no_generation_config(tmp_path):
    folder = Path(publish(tmp_path / "m", "qwen2"))
    torch.save(stored := tensors_of(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "generation_config.json").unlink()
    assert_reads_as_transformers_does(folder)
    save_model(Pretrained(str(folder)), (), tmp_path / "copy", torch.bfloat16)
    assert_same_bits(tensors_of(tmp_path / "copy"), stored)


@pytest.mark.parametrize("architecture", ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"])
def test_a_composite_that_was_stored_without_its_tower(architecture, tmp_path, caplog):
    folder = publish(tmp_path / "m", "qwen3_5")
    store(folder, {key: tensor for key, tensor in tensors_of(folder).items() if is_text(key)})
    configure(folder, architectures=[architecture])
    model = load_model(folder)
    assert type(model).__name__ == architecture
    assert ("on text only" in caplog.text) == ("Conditional" in architecture)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)
    assert_writes_what_it_is_given(folder, tmp_path / "copy")


EXPERT = "model.layers.1.block_sparse_moe.experts.2.w1.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: stored.pop("model.norm.weight"), "no weights for model.norm.weight"),
        (lambda stored: stored.pop(EXPERT), "layers.1.mlp.experts.gate_up_proj do not fit together"),
        (lambda stored: stored.update({HEAD: torch.ones(9, 32)}), r"shape \[9, 32\], but .* calls for \[384, 32\]"),
    ],
)
def test_weights_that_do_not_fit_are_named(damage, message, tmp_path):
    folder = publish(tmp_path / "m", "mixtral")
    damage(stored := tensors_of(folder))
    store(folder, stored)
    with pytest.raises(ModelError, match=message):
        Pretrained(folder)


def test_unused_tensors_get_a_notice_unless_they_are_expected(tmp_path, caplog):
    Pretrained(publish(tmp_path, "qwen3_5"))
    assert "no use for" not in caplog.text
    store(tmp_path, tensors_of(tmp_path) | {"score.weight": torch.ones(1, 32)})
    Pretrained(str(tmp_path))
    assert "such as score.weight" in caplog.text


def test_a_model_that_needs_an_image_is_refused(tmp_path):
    AutoConfig.for_model("blip-2").save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="Choose a causal language model"):
        read_model_config(str(tmp_path))


@pytest.mark.parametrize("publisher", [publish_mxfp4, publish_fp8])
def test_a_quantized_checkpoint_trains_and_comes_back_plain(publisher, make_config, tmp_path):
    plain = {key: tensor.float() for key, tensor in publisher(tmp_path / "m").items()}
    assert_reads_as_transformers_does(tmp_path / "m")
    assert main(["export", str(tmp_path / "m"), str(tmp_path / "copy")]) == 0
    assert_same_bits(tensors_of(tmp_path / "copy"), plain)

    (row,) = train(make_config(model={"name": str(tmp_path / "m")}, train={"steps": 1}))
    assert row["train/updates"] == 1 and row["rollout/logprob_gap"] < 1e-3
    trained = tensors_of(tmp_path / "run/model")
    torch.testing.assert_close(trained, plain, rtol=0, atol=1.1e-3)  # one step of AdamW
    assert not any(torch.equal(trained[key], plain[key]) for key in plain if ".0.mlp.experts." in key)
    assert "quantization_config" not in config_of(tmp_path / "run/model")
    from_pretrained(tmp_path / "run/model")


def test_fp8_blocks_need_not_divide_a_weight(tmp_path):
    plain = publish_fp8(tmp_path, block=(5, 7))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert_same_bits(Pretrained(str(tmp_path)).read(name, slice(13, None)), plain[name][13:])


@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8", "weight_block_size": [128, 128]}])
def test_fp8_that_the_config_does_not_describe_is_refused(settings, tmp_path):
    publish_fp8(tmp_path)
    configure(tmp_path, quantization_config=settings)
    with pytest.raises(ModelError, match="quantized in a way that its config does not explain"):
        Pretrained(str(tmp_path))


@pytest.mark.parametrize(("command", "method"), [("train", "awq"), ("plan", "bitsandbytes"), ("eval", "gptq")])
def test_other_quantizations_are_refused_from_the_config(command, method, tmp_path, capsys):
    folder = Path(publish(tmp_path / "m", "qwen2"))
    configure(folder, quantization_config={"quant_method": method})
    (folder / "model.safetensors").unlink()
    (tmp_path / "config.yaml").write_text(json.dumps({"env": {"name": "sokoban"}, "model": {"name": str(folder)}}))
    assert main([command, str(tmp_path / "config.yaml"), f"output_dir={tmp_path / 'run'}"]) == 2
    error = capsys.readouterr().err
    assert f"is quantized with {method}" in error and "Give the unquantized model" in error
