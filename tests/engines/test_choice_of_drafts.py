"""`rollout.drafts`: its values, the engine that it leads to, and vLLM's own speculative decoding beside it."""

import pytest
import torch

from fastragen.config.loading import load_config
from fastragen.distributed.world import World
from fastragen.engines.vllm.engine import VllmEngine
from fastragen.engines.vllm.speculation import check_speculation
from fastragen.errors import UserError
from fastragen.run.resuming import changed_settings, check_settings
from fastragen.startup import preflight
from fastragen.startup.planner import Planner

SPECULATION = "rollout.vllm.speculative_config"


def config_with(*overrides):
    return load_config("quickstart", overrides)


@pytest.mark.parametrize(("text", "value"), [("0", 0), ("16", 16), ("auto", "auto"), ('"4"', 4), ("${DRAFTS}", 3)])
def test_a_value_is_read_as_other_numbers_are(text, value, monkeypatch):
    monkeypatch.setenv("DRAFTS", "3")
    assert config_with(f"rollout.drafts={text}").rollout.drafts == value


@pytest.mark.parametrize("text", ["true", "off", "null", "-1", "17", "2.5", "ngram"])
def test_a_bad_value_is_refused(text):
    with pytest.raises(UserError, match=r"^rollout\.drafts: it should be a whole number from 0 \(off\) to 16, or auto"):
        config_with(f"rollout.drafts={text}")


def test_it_may_change_on_resuming(tmp_path):
    changes = changed_settings(config_with(), config_with("rollout.drafts=4"))
    check_settings(changes, tmp_path)
    assert changes == {"rollout.drafts": ("auto", 4)}


@pytest.mark.parametrize("needs_vllm", ["rollout.engine=vllm", "rollout.tensor_parallel=2"])
def test_a_number_is_refused_with_vllm_and_each_fix_works(needs_vllm):
    with pytest.raises(UserError, match=r"rollout\.drafts=1 needs the native engine") as refusal:
        config_with(needs_vllm, "rollout.drafts=1")
    fixes = str(refusal.value).partition(" Set ")[2].removesuffix(".").split(", or ")
    fixed = [config_with(needs_vllm, "rollout.drafts=1", *fix.split()).rollout for fix in fixes]
    assert [own.drafts for own in fixed] == ["auto", 1]
    assert (fixed[1].engine, fixed[1].tensor_parallel) == ("native", 1)
    assert config_with(needs_vllm, "rollout.drafts=0").rollout.drafts == 0


@pytest.mark.parametrize(("drafts", "engine"), [("auto", "vllm"), (0, "vllm"), (4, "native")])
def test_on_a_gpu_with_vllm_a_number_chooses_the_native_engine(drafts, engine, tiny_model, monkeypatch):
    monkeypatch.setattr(preflight, "version", lambda _: "0.35.0")
    monkeypatch.setattr(preflight, "choose_device", lambda *_: torch.device("cuda"))
    config = config_with(
        f"model.name={tiny_model}", "model.dtype=float32", "train.kernels=torch", f"rollout.drafts={drafts}"
    )
    assert preflight.preflight(config, World()).engine == Planner(config, 1, 80).engine == engine


def test_the_start_up_line_says_why_the_engine_is_native(tiny_model):
    config = config_with(f"model.name={tiny_model}", "rollout.drafts=4")
    plan = preflight.preflight(config, World())
    assert "engine native (for rollout.drafts)," in preflight.check_device(config, plan, World())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{SPECULATION}={{method: eagle3, model: some/head}}"], "not 'eagle3'.*draft model's would be random"),
        (["rollout.vllm={spec_model: some/head, spec_tokens: 3}"], "spec_model needs one of the methods"),
        ([f"{SPECULATION}={{method: ngram, rejection_sample_method: fly}}"], "standard or block, not 'fly'"),
        (["rollout.vllm.spec_method=suffix", f"{SPECULATION}.rejection-sample-method=synthetic"], "not 'synthetic'"),
        ([f"{SPECULATION}=ngram"], "must hold keys"),
        ([f"{SPECULATION}.method=ngram", "rollout.drafts=0"], "Remove one of them"),
    ],
)
def test_unsound_speculation_is_refused_before_vllm_starts(overrides, message):
    config = config_with(*overrides)  # which loads, so that a stored run with it still opens
    with pytest.raises(UserError, match=message):
        VllmEngine(config, World(), torch.device("cpu"), torch.float32, None, lambda _: iter(()), 0.5)


@pytest.mark.parametrize(
    "override",
    [
        f"{SPECULATION}=null",
        f"{SPECULATION}={{method: suffix, rejection_sample_method: block}}",
        "rollout.vllm={spec_method: ngram_gpu, spec_tokens: 3}",
    ],
)
def test_sound_speculation_is_allowed(override):
    assert check_speculation(config_with(override).rollout) is None
