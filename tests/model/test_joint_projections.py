"""Sibling layers share a matmul in a rollout, and the engine's weights keep their addresses if they are kept."""

import copy
import weakref

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from fastragen.engines.native.engine import NativeEngine
from fastragen.model.hf import joint_projections, probe
from fastragen.model.hf.joint_projections import joining_projections, sibling_layers
from fastragen.model.hf.probe import abilities_of, decoder_for
from fastragen.model.lora import plain_weights
from tests.support.families import TEXT, make_model
from tests.support.generation import PROMPT, assert_logprobs_are_the_models, generate, request
from tests.support.synthetic import random_model
from tests.support.tiers import slow_case, tiered
from tests.support.training import make_trainer

WITHOUT_SIBLINGS = {"gpt2", "gpt_neox", "phi3"}  # their checkpoints have them joined


@pytest.fixture
def products(monkeypatch):
    """The weight of each joint product that is computed."""
    weights, prepare = [], joint_projections.frozen_product

    def watched(weight, bias):
        product = prepare(weight, bias)
        return lambda inputs: weights.append(weight) or product(inputs)

    monkeypatch.setattr(joint_projections, "frozen_product", watched)
    return weights


@pytest.fixture
def attention():
    """An attention layer with joined projections, of which the keys' has no bias, and an unjoined copy."""
    model = random_model("qwen2")
    layer = model.model.layers[0].self_attn
    layer.k_proj.bias = None
    for projection in (layer.q_proj, layer.v_proj):
        nn.init.normal_(projection.bias)
    return model, layer, copy.deepcopy(layer)


@pytest.mark.parametrize("model_type", tiered(TEXT, quick=["qwen2"], slow=["gemma4_text", "qwen3_5_text"]))
def test_a_pass_has_one_product_for_each_set_of_siblings(model_type, products):
    model, requests = make_model(model_type), [request(PROMPT, max_tokens=3), request(PROMPT[:9], 1, max_tokens=3)]
    for name, parameter in model.named_parameters():
        if name.endswith("proj.bias"):  # they start at 0
            nn.init.normal_(parameter, std=0.2)
    engine = NativeEngine(decoder_for(model), 1000)
    products.clear()  # of the probe's
    passes = []
    with engine.awake(), model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        completions = generate(engine, requests)
    assert bool(products) == (model_type not in WITHOUT_SIBLINGS)
    assert len(products) == len(passes) * len(list(sibling_layers(model)))
    assert not any("forward" in vars(module) for module in model.modules())
    assert_logprobs_are_the_models(model, requests, completions)


@torch.no_grad()
def test_each_layer_gives_its_own_result_in_any_order_and_for_any_input(attention, products):
    model, layer, plain = attention
    inputs, other = torch.randn(2, 3, 5, layer.q_proj.in_features)

    def check(name, given):
        torch.testing.assert_close(getattr(layer, name)(given), getattr(plain, name)(given))

    with joining_projections(model):
        for name in ("v_proj", "q_proj", "k_proj"):
            check(name, inputs)
        assert len(products) == 1
        check("q_proj", inputs)
        check("k_proj", other)
        inputs.mul_(2)
        check("v_proj", inputs)
        assert len(products) == 2
        check("q_proj", inputs[:, :0])
        with torch.enable_grad():
            layer.q_proj(inputs).sum().backward()
    assert layer.q_proj.weight.grad.any()


@torch.no_grad()
def test_no_activation_is_held_for_a_sibling_that_is_never_called(attention):
    model, layer, _ = attention
    with joining_projections(model):
        inputs = torch.randn(4, layer.k_proj.in_features)
        held = [weakref.ref(tensor.untyped_storage()) for tensor in (inputs, layer.k_proj(inputs))]
        assert held[1]() is not None
        del inputs
        assert [storage() for storage in held] == [None, None]


def test_an_architecture_that_needs_contiguous_projections_is_not_joined(monkeypatch):
    def flattening(mlp, hidden):
        return mlp.down_proj(mlp.gate_proj(hidden).view(-1).view(1, -1, mlp.intermediate_size) * mlp.up_proj(hidden))

    assert abilities_of(random_model("llama")).can_join
    monkeypatch.setattr(probe, "_PROBED", {})
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", flattening)
    abilities = abilities_of(random_model("llama"))
    assert (abilities.obstacle, abilities.can_join) == (None, False)


def test_a_gpu_joins_only_what_it_can_view_as_one_weight(gpu, products):
    model = random_model().cuda()
    mlp = model.model.layers[0].mlp
    joint_projections.make_adjacent([mlp.gate_proj.weight, mlp.up_proj.weight])
    with joining_projections(model), torch.no_grad():
        assert {module for module in model.modules() if "forward" in vars(module)} == {mlp.gate_proj, mlp.up_proj}
        mlp(torch.ones(2, mlp.gate_proj.in_features, device="cuda"))
    assert [weight.data_ptr() for weight in products] == [mlp.gate_proj.weight.data_ptr()]


@pytest.fixture
def shards_for(make_config):
    trainers = []

    def make(**changes):
        trainers.append(make_trainer(make_config(model={"dtype": "bfloat16"}, **changes)))
        return trainers[0].parts.policy.shards

    yield make
    trainers[0].world.disconnect()


def storages(model):
    return [parameter.untyped_storage() for parameter in model.parameters()]


def assert_siblings_are_adjacent(twin):
    groups = list(joint_projections.sibling_parameters(twin))
    assert len(groups) == 2 * 3  # in each layer, two of weights and one of biases
    assert all(map(joint_projections._are_adjacent, groups))


@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize("lora", [{"rank": None}, slow_case({"rank": 4, "targets": ["q_proj"]})], ids=["full", "LoRA"])
def test_each_sync_brings_the_new_weights_and_only_a_kept_twin_stays_where_it_is(shards_for, lora, keeps):
    shards = shards_for(lora=lora)
    twin, found = shards.skeleton(), []
    for _ in range(2):
        with torch.no_grad():
            for parameter in shards.model.parameters():
                if parameter.requires_grad:
                    parameter.add_(0.1)
        with shards.with_full_weights(twin, keeps):
            expected = dict(plain_weights(shards.model, torch.device("cpu"), torch.bfloat16))
            torch.testing.assert_close(twin.state_dict(), expected, rtol=0, atol=0)
            assert_siblings_are_adjacent(twin)
            found.append([weakref.ref(storage) for storage in storages(twin)])
            query = weakref.ref(twin.model.layers[0].self_attn.q_proj.weight.untyped_storage())
        assert (query() is not None) == keeps
    assert all(first() is second() is not None for first, second in zip(*found, strict=True)) == keeps


def test_a_frozen_models_twin_holds_no_copy(shards_for):
    source = shards_for()
    shards = type(source)(source._source.name, source.placement, lambda model: model.requires_grad_(False))
    expected = copy.deepcopy(shards.model.state_dict())
    with shards.with_full_weights(twin := shards.skeleton()):
        assert_siblings_are_adjacent(twin)
        assert list(map(id, storages(twin))) == list(map(id, storages(shards.model)))
        torch.testing.assert_close(twin.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_graph_captured_before_a_sync_computes_with_the_weights_after_it(make_config, gpu, products):
    trainer = make_trainer(make_config(rollout={"max_context": 32}, train={"kernels": "torch"}))
    shards, inputs = trainer.parts.policy.shards, torch.randn(2, 32, device="cuda", dtype=torch.bfloat16)
    twin, graph = shards.skeleton(), torch.cuda.CUDAGraph()
    mlp = twin.model.layers[0].mlp
    products.clear()
    with torch.no_grad():
        with shards.with_full_weights(twin, keeps_memory=True), joining_projections(twin), torch.cuda.graph(graph):
            replayed = mlp(inputs)
        assert len(products) == 1
        products.clear()
        before = mlp(inputs)
        shards.model.model.layers[0].mlp.up_proj.weight.mul_(2)
        with shards.with_full_weights(twin, keeps_memory=True):
            graph.replay()
    torch.testing.assert_close(replayed.cpu(), 2 * before.cpu())
    trainer.world.disconnect()
