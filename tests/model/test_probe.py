"""The probe lets a model share prefixes only if that gives its own results. The others still get batches."""

import logging

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from fastragen import cross_score
from fastragen.model.decoder import Abilities, Decoder
from fastragen.model.hf import probe
from fastragen.model.hf.probe import abilities_of, decoder_for
from fastragen.model.scoring import Scorer
from fastragen_kernels.tree.forest import Target
from fastragen_kernels.tree.recurrence import tree
from tests.support import scoring
from tests.support.families import LONGROPE, RECURRENT, make_model
from tests.support.helpers import assert_near
from tests.support.reference import cell_by_cell
from tests.support.scoring import check_against_plain_scoring
from tests.support.synthetic import random_model

PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 20], [30]]
REASONINGS = [[40, 41, 42], [43], [40, 41, 44, 45, 46]]
LATENT_ATTENTION = {
    "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8,
    "num_key_value_heads": 4, "first_k_dense_replace": 2,
}  # fmt: skip


class TokenShift(LlamaForCausalLM):
    """Its last MLP also sees a little of the token before."""

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[-1].post_attention_layernorm.register_forward_hook(
            lambda _, __, hidden: hidden + 0.1 * torch.nn.functional.pad(hidden, (0, 0, 1, -1))
        )


def share_regardless(monkeypatch):
    monkeypatch.setattr(scoring, "decoder_for", lambda model: Decoder(model, Abilities(None)))


def test_a_model_whose_tokens_mix_outside_attention_fails_the_probe_and_is_scored_right(monkeypatch):
    model = TokenShift(make_model("llama").config).eval()
    assert "mix in a way of their own" in abilities_of(model).obstacle
    check_against_plain_scoring(model, [1000])
    share_regardless(monkeypatch)
    with pytest.raises(AssertionError):
        check_against_plain_scoring(model, [1000])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "planner"),
    [*((name, "plan_windows") for name in RECURRENT), ("nemotron_h", "plan_scan"), ("qwen3_5_text", "plan_scan")],
)
def test_a_leak_between_branches_is_caught_by_the_comparison_and_by_the_probe(model_type, planner, monkeypatch):
    plan = getattr(tree, planner)

    def leaking(parents, *arguments, **keywords):
        """Each branch goes on from the row before it, as in transformers' own functions."""
        rows = torch.arange(len(parents)).numpy()
        return plan((parents < 0) * parents + (parents >= 0) * (rows - 1), *arguments, **keywords)

    model = make_model(model_type)
    share_regardless(monkeypatch)
    check_against_plain_scoring(model, [1000])
    monkeypatch.setattr(tree, planner, leaking)
    with pytest.raises(AssertionError):
        check_against_plain_scoring(model, [1000])
    monkeypatch.setattr(probe, "_PROBED", {})
    assert "changed the results" in abilities_of(model).obstacle


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("olmo3", {"sliding_window": 6}),
        ("starcoder2", {}),
        ("deepseek_v3", LATENT_ATTENTION),
        ("falcon_h1", {"lm_head_multiplier": 0.3, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4}),
    ],
)
def test_architectures_that_nothing_here_names_share(model_type, options):
    model = make_model(model_type, **options)
    assert decoder_for(model).shares_prefixes
    check_against_plain_scoring(model, [30, 1000])


@pytest.mark.parametrize(
    "model_type", ["gpt_oss", "lfm2", "nemotron_h", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text"]
)
@pytest.mark.slow
def test_todays_models_share_at_their_real_depths_without_weights(model_type):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))
    assert abilities_of(model).can_fuse


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [("mamba", {}, "mix in a way of their own"), ("bloom", {}, "miniature"), ("phi3", LONGROPE, "longrope")],
)
def test_other_models_are_scored_right_with_one_notice_of_what_they_lose(model_type, options, cause, caplog):
    probe.notify_once.cache_clear()
    model = make_model(model_type, **options)
    with caplog.at_level(logging.WARNING, "fastragen"):
        scores = cross_score(model, PROMPTS, REASONINGS)
        check_against_plain_scoring(model, [30, 1000])
    assert_near(scores, cell_by_cell(model, PROMPTS, REASONINGS), 1e-5)
    (notice,) = (record.message for record in caplog.records if "Prefixes are not shared" in record.message)
    assert cause in notice
    assert "in padded batches" in notice
    assert "uses transformers' cache" in notice


def test_a_model_with_few_tokens_shares():
    assert decoder_for(random_model("llama", vocab_size=12)).abilities.obstacle is None


def test_they_are_scored_in_batches_within_the_budget():
    model, passes = make_model("mamba"), []
    scorer = Scorer(decoder_for(model), 40)
    model.get_input_embeddings().register_forward_hook(lambda _, tokens, __: passes.append(tuple(tokens[0].shape)))
    scorer.logprobs([Target([7] * (length + 1), [length]) for length in (50, 10, 9, 9, 8, 8, 2)])
    assert passes == [(1, 50), (4, 10), (1, 8), (1, 2)]


def test_the_probe_leaves_the_callers_random_numbers_alone(monkeypatch):
    model = make_model("llama")
    monkeypatch.setattr(probe, "_PROBED", {})
    before = torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        assert abilities_of(model).obstacle is None
    assert torch.equal(torch.get_rng_state(), before)
