"""`shared_logprobs` against each row run through the model by itself."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.checkpoint import checkpoint

from fastragen import shared_logprobs
from fastragen.model.hf.probe import notify_once
from tests.support.families import COMPOSITE, LONGROPE, TEXT, UNSHARED, make_model
from tests.support.helpers import assert_near, assert_same_gradients, run_on_two_ranks, take_gradients
from tests.support.memory import workspace
from tests.support.padded import padded_batch, some_loss
from tests.support.reference import row_by_row
from tests.support.tiers import slow_case

QUICK = "qwen2", "gemma2", "gpt2", "lfm2", "bloom"


def state_of(model):
    """All that a module holds besides tensors, with its hooks."""
    attributes = [
        (name, list(value) if isinstance(value, dict) else value)
        for module in model.modules()
        for name, value in vars(module).items()
        if not isinstance(value, torch.Tensor)
    ]
    return attributes, model.config.get_text_config()._attn_implementation


def check(model, batch=None, plain=None, limit=1e-4, **options):
    batch, plain = batch or padded_batch(), plain or model
    expected = row_by_row(plain, *batch, options.get("temperature", 1.0))
    some_loss(*expected).backward()
    gradients, before = take_gradients(plain), state_of(model)
    results = shared_logprobs(model, *batch, **options)
    assert state_of(model) == before
    some_loss(*results).backward()
    assert state_of(model) == before
    for actual, exact in zip(results, expected, strict=True):
        assert_near(actual, exact, limit / 10)
        assert not actual[batch[2] == 0].any()
    found = {name.replace("._checkpoint_wrapped_module", ""): own for name, own in take_gradients(model).items()}
    assert_same_gradients(found, gradients, limit)


@pytest.mark.parametrize("name", [own if own in QUICK else slow_case(own) for own in TEXT | UNSHARED | COMPOSITE])
def test_each_architecture(name):
    check(make_model(name), temperature=0.7)


def test_each_distinct_token_is_computed_once():
    model, (input_ids, attention_mask, loss_mask), seen = make_model("llama"), padded_batch(), []
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    shared_logprobs(model, input_ids, attention_mask, loss_mask)
    contexts = {
        tuple(ids[:end][mask[:end] > 0].tolist())
        for ids, mask, scored in zip(input_ids, attention_mask, loss_mask, strict=True)
        for end in range(1, int(scored.nonzero()[-1]) + 1)
    }
    assert seen == [(1, len(contexts - {()}))]


def test_padding_anywhere_and_with_any_id():
    input_ids, attention_mask, loss_mask = padded_batch()
    attention_mask[:, 12] = attention_mask[1] = loss_mask[1] = 0
    check(
        make_model("gpt2"), (input_ids.masked_fill(attention_mask == 0, -100), attention_mask.bool(), loss_mask * 1.0)
    )


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize("rows", [0, 7])
def test_with_nothing_to_score_the_gradients_are_zero(name, rows):
    model, (input_ids, _, loss_mask) = make_model(name), (own[:rows] for own in padded_batch())
    logprobs, entropy = shared_logprobs(model, input_ids, None, 0 * loss_mask)
    (logprobs + entropy).sum().backward()
    assert logprobs.shape == input_ids.shape
    assert not any(parameter.grad.any() for parameter in model.parameters())


def by_transformers(model, **options):
    model.gradient_checkpointing_enable(options)


def by_wrapper(model):
    apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)


@pytest.mark.parametrize("name", ["qwen2", slow_case("qwen3_5_text"), slow_case("stablelm")])
@pytest.mark.parametrize("enable", [*(partial(by_transformers, use_reentrant=x) for x in (False, True)), by_wrapper])
def test_checkpointing_with_other_passes_before_the_backward_one(name, enable):
    plain, model = make_model(name), make_model(name).train()
    enable(model)
    check(model, plain=plain)

    def loss(model, score):
        first, last = score(model, *padded_batch(1)), score(model, *padded_batch(2, prompts=(20,)))
        return some_loss(*first) + some_loss(*row_by_row(model, *padded_batch(3))) + some_loss(*last)

    loss(model, shared_logprobs).backward()
    loss(plain, row_by_row).backward()
    found, expected = (dict(enumerate(take_gradients(own).values())) for own in (model, plain))
    assert_same_gradients(found, expected, 1e-4)


def checkpointed_by_hand(is_reentrant):
    def change(model):
        layer = model.model.layers[1]
        own = layer.forward
        layer.forward = lambda x, **rest: checkpoint(partial(own, **rest), x, use_reentrant=is_reentrant)

    return change


def divide_the_logits(output):
    output.logits /= 0.98
    return output


def attend_by_itself(model):
    model.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)


def patch_the_forward(model):
    own = model.forward
    model.forward = lambda **inputs: divide_the_logits(own(**inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (checkpointed_by_hand(True), "checkpointed in a way"),
        (checkpointed_by_hand(False), "checkpointed in a way"),
        (attend_by_itself, "LlamaAttention of this model is patched"),
        (patch_the_forward, "changes this model's logits"),
        (lambda model: model.register_forward_hook(lambda *call: divide_the_logits(call[2])), "changes this model's"),
    ],
)
def test_what_would_give_wrong_results_is_refused(change, message):
    change(model := make_model("llama"))
    before = state_of(model)
    with pytest.raises(ValueError, match=message):
        shared_logprobs(model, *padded_batch())
    assert state_of(model) == before


def test_layers_that_have_their_own_copy_of_the_config():
    model = make_model("llama")
    model.model.layers[1] = copy.deepcopy(model.model.layers[1])
    model.config = copy.deepcopy(model.config)
    check(model)
    assert model.model.layers[1].self_attn.config._attn_implementation == "eager"


def test_a_wrapper_that_passes_the_models_hooks_by():
    """So did peft before 0.21. Granite scales its logits."""

    class Wrapper(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **inputs):
            return self.model.forward(**inputs)

    model = make_model("granite")
    assert_near(shared_logprobs(Wrapper(model), *padded_batch())[0], row_by_row(model, *padded_batch())[0], 1e-5)


def with_a_banned_token(model):
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(300), -1e4))
    return model


def with_a_patched_convolution(model):
    layer = model.model.layers[0].conv
    own = layer.forward
    layer.forward = lambda *arguments, **keywords: 2 * own(*arguments, **keywords)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"]},
        slow_case({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "use_dora": True}),
    ],
)
def test_lora(settings):
    from peft import LoraConfig, get_peft_model

    base = make_model("gemma2", tie_word_embeddings=False)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))
    model.gradient_checkpointing_enable()
    check(model.train(), temperature=1.3)
    with model.disable_adapter(), torch.no_grad():
        assert_near(shared_logprobs(model, *padded_batch())[0], row_by_row(model, *padded_batch())[0], 1e-5)


@pytest.mark.parametrize("case", ["recurrence", "dropout", "opt", "longrope", "hook", "patch"])
def test_a_model_that_cannot_share_gets_one_notice(case, caplog):
    notify_once.cache_clear()
    model, reason = {
        "recurrence": lambda: (make_model("mamba"), "miniature"),
        "dropout": lambda: (make_model("llama", attention_dropout=1e-12).train(), "its attention has dropout"),
        "opt": lambda: (make_model("opt", attention_dropout=1e-12, dropout=0.0, ffn_dim=32).train(), "has dropout"),
        "hook": lambda: (with_a_banned_token(make_model("llama")), "output layer has a hook"),
        "patch": lambda: (with_a_patched_convolution(make_model("lfm2")), "patched or offloaded"),
        "longrope": lambda: (make_model("phi3", **LONGROPE), "rotary"),
    }[case]()
    batch = padded_batch(prompts=(12, 14))
    check(model, batch)
    shared_logprobs(model, *batch)
    (notice,) = [record.message for record in caplog.records if record.name.startswith("fastragen")]
    assert reason in notice


def test_prompt_tuning():
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(make_model("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    input_ids = torch.tensor([[5, 6, 7, 8]])
    logprobs, _ = shared_logprobs(model, input_ids, None, torch.tensor([[0, 1, 1, 1]]))
    expected = model(input_ids=input_ids).logits[0, 3:-1].log_softmax(1)[range(3), input_ids[0, 1:]]
    assert_near(logprobs[0, 1:], expected, 1e-5)


@pytest.mark.parametrize("shares", [True, False])
def test_autocast_and_a_head_in_fp32(shares):
    model, batch = make_model("llama"), padded_batch()
    if not shares:
        model.lm_head.register_forward_hook(lambda *_: None)
    exact = row_by_row(model, *batch)[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(shared_logprobs(model, *batch)[0], exact, 2e-2)
        hidden = []
        model.model.norm.register_forward_hook(lambda *call: hidden.append(call[2]))
        logprobs, _ = shared_logprobs(model, batch[0][:1, -15:-9], None, torch.arange(6)[None] > 0, fp32_head=True)
    expected = model.lm_head(hidden[0][0].float()).log_softmax(1)[range(5), batch[0][0, -14:-9]]
    assert_near(logprobs[0, 1:], expected, 1e-6)


def test_a_compiled_model():
    model = make_model("llama")
    compiled = torch.compile(model, backend="eager")
    assert_near(shared_logprobs(compiled, *padded_batch())[0], row_by_row(model, *padded_batch())[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_hooked", [False, True])
def test_it_holds_no_logits(is_hooked):
    model = make_model("llama", vocab_size=100_000)
    if is_hooked:
        model.lm_head.forward = model.lm_head.forward
    input_ids = torch.randint(100_000, (8, 500))
    loss_mask = (torch.arange(500) > 0).expand(8, -1)
    _, held = workspace(lambda: shared_logprobs(model, input_ids, None, loss_mask)[0].sum().backward())
    assert held < input_ids.numel() * 100_000 * 4 / 3


@pytest.mark.slow
def test_ddp_and_fsdp_on_two_ranks():
    run_on_two_ranks("tests.support.sharing_worker")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"loss_mask": [[0, 1, 1]]}, ValueError, r"first token, which nothing predicts, at \[0, 1\]"),
        ({"loss_mask": [[1, 0, 1]]}, ValueError, r"set on padding at \[0, 0\]"),
        ({"loss_mask": [[0, 1]]}, ValueError, r"loss_mask has shape \(1, 2\)"),
        ({"attention_mask": [[1, 2, 2]]}, ValueError, "only 0 and 1"),
        ({"input_ids": [[1, 2, 384]]}, ValueError, "outside the vocabulary of 384"),
        ({"input_ids": [1, 2, 3]}, ValueError, r"\[batch, length\]"),
        ({"input_ids": [[1.0, 2, 3]]}, TypeError, "token ids"),
    ],
)
def test_bad_batches(change, error, message):
    batch = {"input_ids": [[1, 2, 3]], "attention_mask": [[0, 1, 1]], "loss_mask": [[0, 0, 1]]} | change
    with pytest.raises(error, match=message):
        shared_logprobs(make_model("llama"), **{name: torch.tensor(values) for name, values in batch.items()})


def test_a_model_without_a_head_is_refused():
    with pytest.raises(TypeError, match="causal LM, not LlamaModel"):
        shared_logprobs(make_model("llama").model, *padded_batch())
