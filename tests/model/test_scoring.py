import copy

import pytest
import torch

from fastragen import cross_score
from fastragen.model.hf.probe import decoder_for
from tests.support.families import COMPOSITE, RECURRENT, TEXT, make_model
from tests.support.helpers import assert_near
from tests.support.memory import workspace
from tests.support.reference import cell_by_cell
from tests.support.scoring import MAIN_MODELS, check_against_plain_scoring
from tests.support.synthetic import random_model
from tests.support.tiers import slow_case, tiered

FAMILIES = [*TEXT, *COMPOSITE]


@pytest.mark.parametrize("model_type", tiered(FAMILIES, quick=["qwen2", "qwen3_5"], slow=FAMILIES))
def test_equals_scoring_each_sequence_however_the_forest_is_cut(model_type):
    model = make_model(model_type)
    assert decoder_for(model).shares_prefixes
    check_against_plain_scoring(
        model, [1, 5, 13, 26, 33, 50, 1000] if model_type in MAIN_MODELS + RECURRENT else [30, 1000]
    )


PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 20], [5, 6, 7, 8, 9, 10, 11, 12], [30]]
REASONINGS = [[40, 41, 42], [43], [40, 41, 44, 45, 46], [], [43]]


@pytest.mark.parametrize("model_type", [*MAIN_MODELS, *RECURRENT, "gemma4", "gpt_oss"])
@pytest.mark.parametrize("budget", [slow_case(1), 9, 4096])
def test_cross_score(model_type, budget):
    model = make_model(model_type)
    scores = cross_score(model, PROMPTS, REASONINGS, temperature=1.2, token_budget=budget)
    assert_near(scores, cell_by_cell(model, PROMPTS, REASONINGS, 1.2), 1e-5)
    assert torch.equal(scores[:, 0], scores[:, 2])


def test_cross_score_runs_each_prompt_once_and_holds_no_logits():
    model, seen = random_model(vocab_size=20000), []
    model.get_input_embeddings().register_forward_hook(lambda _, tokens, __: seen.append(tokens[0].numel()))
    prompts, reasonings = [[p] * 100 for p in range(3)], [[r] * 21 for r in range(10, 20)]
    _, held = workspace(lambda: cross_score(model, prompts, reasonings, token_budget=150))
    assert sum(seen) == 3 * (100 + 10 * 20)
    assert max(seen) <= 150
    assert held < 4 * 150 * 20000 / 3


def test_cross_score_leaves_the_model_as_it_found_it_even_after_an_error():
    model = random_model("gpt2", attention="sdpa").train()  # GPT-2 has dropout
    model.transformer.h[0].eval()

    def state():
        modules = [(module.training, len(module._forward_pre_hooks)) for module in model.modules()]
        return modules, model.config.to_dict(), model.config._attn_implementation, torch.get_rng_state().tolist()

    expected, before = cell_by_cell(copy.deepcopy(model).eval(), PROMPTS, REASONINGS), state()
    scores = cross_score(model, PROMPTS, REASONINGS)
    with pytest.raises(ValueError, match="temperature"):
        cross_score(model, PROMPTS, REASONINGS, temperature=-1)
    assert_near(scores, expected, 1e-5)
    assert state() == before
    assert not scores.requires_grad


def test_logits_that_the_head_cannot_reproduce_are_an_error():
    model = random_model("bloom")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.01)
    with pytest.raises(ValueError, match="cannot follow"):
        cross_score(model, PROMPTS, REASONINGS)


@pytest.mark.parametrize(
    ("prompts", "reasonings", "error", "message"),
    [
        ([[]], [[1]], ValueError, "at least one token"),
        (["text"], [[1]], TypeError, "token ids"),
        ([1, 2], [[1]], TypeError, "token ids"),
        ([[1]], [[384]], ValueError, "vocabulary"),
        ([[1] * 2048], [[1, 2]], ValueError, "context is 2048"),
    ],
)
def test_cross_score_refuses_bad_arguments(prompts, reasonings, error, message):
    with pytest.raises(error, match=message):
        cross_score(random_model(), prompts, reasonings)


def test_cross_score_of_nothing():
    assert cross_score(random_model(), [[1], [2]], []).shape == (0, 2)
    with pytest.raises(TypeError, match="causal LM"):
        cross_score(random_model().model, [[1]], [[1]])
