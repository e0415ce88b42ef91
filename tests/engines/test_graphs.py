"""Decoding under CUDA graphs, on the simulated device, against the same models on the CPU."""

import copy
from dataclasses import replace

import pytest
import torch

from fastragen.engines.native import cache as state_cache
from fastragen.engines.native import graphs
from fastragen.engines.native.cache import PrefixCache
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.native.sharing_runner import SharingRunner
from fastragen.engines.protocol import Sampling
from fastragen.errors import RunError
from fastragen.model.hf.probe import abilities_of, captures_on, decoder_for
from fastragen.startup import selfcheck
from fastragen_kernels.decoding import decode_attention
from tests.support.families import TEXT, make_model
from tests.support.generation import PROMPT, assert_logprobs_are_the_models, generate, request
from tests.support.helpers import assert_near
from tests.support.simulated.device import simulated_device
from tests.support.simulated.jobs import FEW_HEADS
from tests.support.simulated.places import bare
from tests.support.tiers import slow_case, tiered

MIXTURES = ["gpt_oss", "mixtral", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"]


@pytest.fixture
def gpu(gpu, monkeypatch):
    """Triton's interpreter runs one program at a time, so there are few sequences, and few splits of their keys."""
    monkeypatch.setattr(graphs, "_SMALLEST_BATCH", 2)
    monkeypatch.setattr("fastragen_kernels.decoding._PROGRAMS", 4)
    return gpu


def host_model(model_type="qwen2", **changes):
    with bare():
        abilities_of(model := make_model(model_type, **changes))
    return model


def engine_for(model, dtype=torch.float32, cuda_graphs=True, backend="torch"):
    """An engine over a copy of the model on the device. Prompts skip Triton by default, as its interpreter is slow."""
    twin = copy.deepcopy(model).cuda()
    for parameter in twin.parameters():
        parameter.data = parameter.data.to(dtype)
    return NativeEngine(decoder_for(twin), 1000, cuda_graphs=cuda_graphs, backend=backend)


def completions_of(engine, requests):
    with engine.awake():
        return generate(engine, requests)


def assert_sampled_from(model, requests, completions):
    with bare():
        assert_logprobs_are_the_models(model, requests, completions)


@pytest.mark.parametrize(
    "model_type",
    tiered([name for name in TEXT if name not in MIXTURES], quick=["qwen2"], slow=["gemma4_text", "nemotron_h"]),
)
def test_every_dense_architecture_can_be_captured(model_type, gpu):
    model, requests = host_model(model_type, **FEW_HEADS), [request(PROMPT, max_tokens=3)]
    assert captures_on(abilities_of(model), torch.device("cuda"), torch.float32)
    assert_sampled_from(model, requests, completions_of(engine_for(model), requests))
    assert gpu.graphs == {"captures": 1, "replays": 1 + 2}


@pytest.mark.parametrize("model_type", tiered(MIXTURES, slow=["qwen3_moe", "gpt_oss"]))
def test_a_mixture_in_bf16_decodes_under_a_graph_as_without_one(model_type, gpu):
    model = host_model(model_type, **FEW_HEADS)
    requests = [request(PROMPT[:5], seed, max_tokens=3) for seed in range(2)]
    assert captures_on(abilities_of(model), torch.device("cuda"), torch.bfloat16)
    expected = completions_of(engine_for(model, torch.bfloat16, cuda_graphs=False, backend="triton"), requests)
    assert completions_of(engine_for(model, torch.bfloat16, backend="triton"), requests) == expected
    assert gpu.graphs == {"captures": 1, "replays": 1 + 2}
    if model.config._experts_implementation != "auto":  # which later transformers have, and batches so few tokens
        assert gpu.replayed["_grouped_mm"]


@pytest.mark.parametrize(("capability", "dtype"), [((9, 0), torch.float32), ((8, 0), torch.bfloat16)])
def test_a_mixture_that_is_refused_graphs_could_not_have_been_captured(capability, dtype):
    model = host_model("qwen3_moe", num_hidden_layers=1, **FEW_HEADS)
    with simulated_device(capability=capability):
        assert not captures_on(abilities_of(model), torch.device("cuda"), dtype)
        model.set_experts_implementation("grouped_mm")
        with pytest.raises(RunError, match="the offsets of grouped_mm"):
            completions_of(engine_for(model, dtype), [request(PROMPT)])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2", "lfm2"])
def test_arrivals_departures_a_growing_cache_and_new_weights(model_type, gpu, monkeypatch):
    monkeypatch.setattr(state_cache, "state_capacity", lambda sequences: 2 + 3 * sequences)
    monkeypatch.setattr(PrefixCache.__init__, "__defaults__", (8, 0))
    monkeypatch.setattr("fastragen.engines.native.sharing_runner._LONGEST_WAIT", 3)
    engine = engine_for(host_model(model_type, **FEW_HEADS))
    requests = [request([*PROMPT[:2], seed], seed, 6 - seed) for seed in range(3)]
    for seed in range(2):
        model = host_model(model_type, seed=seed, **FEW_HEADS)
        engine.decoder.model.load_state_dict(copy.deepcopy(model).cuda().state_dict(), assign=True)  # other addresses
        with engine.awake():
            done, waiting = {}, list(enumerate(requests))
            while len(done) < len(requests):
                if waiting:
                    engine.submit(*waiting.pop(0))
                done |= engine.step()
        with bare():
            plain = completions_of(NativeEngine(decoder_for(model), 1000), requests)
        assert [completion.tokens for completion in plain] == [done[n].tokens for n in range(3)]
        assert_sampled_from(model, requests, [done[n] for n in range(3)])
    assert gpu.graphs["replays"] > 2 * gpu.graphs["captures"] > 4


def test_a_graph_that_outlived_its_pool_would_be_caught(gpu, monkeypatch):
    monkeypatch.setattr(PrefixCache.__init__, "__defaults__", (8, 0))
    engine = engine_for(host_model(**FEW_HEADS))
    with engine.awake():
        generate(engine, [request(PROMPT[:3], max_tokens=3)])
        monkeypatch.setattr(graphs.DecodeGraphs, "_forget", lambda _: None)
        with pytest.raises(RuntimeError, match="freed memory"):
            generate(engine, [request(PROMPT, max_tokens=3)])


@pytest.mark.parametrize(
    ("model_type", "expected"), [("qwen2", [20, 4, 3, 1]), slow_case("qwen3_5_text", [20, 4, 3, 9])]
)
def test_only_newcomers_run_outside_the_graph(model_type, expected, gpu, monkeypatch):
    """Equal greedy replies make newcomers and running sequences want the same slots, in either order."""
    monkeypatch.setattr("fastragen.engines.native.sharing_runner._LONGEST_WAIT", 1)
    model, passes = host_model(model_type, **FEW_HEADS), []
    with bare():
        plain = NativeEngine(decoder_for(model), 1000)
        (greedy,) = completions_of(plain, [request(PROMPT, temperature=0, max_tokens=12)])
    engine = engine_for(model)
    prefill = SharingRunner._prefill
    monkeypatch.setattr(
        SharingRunner, "_prefill", lambda *given: passes.append(len(given[1].tokens)) or prefill(*given)
    )
    arrivals = {
        0: request(PROMPT, temperature=0, max_tokens=12),
        2: request(PROMPT + greedy.tokens[:5], temperature=0, max_tokens=7),  # ahead of the first
        3: request([3, 4, 5], 1, max_tokens=4),
        5: request([*PROMPT, greedy.tokens[0]], 2, max_tokens=3),  # wholly cached
    }
    with engine.awake():
        done = {}
        for step in range(12):
            if step in arrivals:
                engine.submit(step, arrivals[step])
            done |= engine.step()
    assert passes == expected
    assert (done[0].tokens, done[2].tokens) == (greedy.tokens, greedy.tokens[5:])
    assert_sampled_from(model, [arrivals[3], arrivals[5]], [done[3], done[5]])


@pytest.mark.slow
def test_a_step_waits_for_the_device_once_however_it_samples(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_SMALLEST_BATCH", 4)
    engine = engine_for(host_model(**FEW_HEADS), torch.bfloat16, backend="triton")
    samplings = [Sampling(), Sampling(0.0), Sampling(0.5, top_p=0.9, top_k=40)]
    with engine.awake():
        for step in range(4):
            engine.submit(step, replace(request([step, 8, 9]), sampling=samplings[step % 3]))
            gpu.clear()
            engine.step()
            assert gpu.waits.total() == 1 or (step, gpu.graphs["captures"]) == (1, 1), gpu.waits
    assert gpu.graphs == {"replays": 1}


def test_graphs_last_from_a_validation_to_the_next_rollout_but_cached_tokens_do_not(gpu):
    model, requests = host_model(**FEW_HEADS), [request(PROMPT, max_tokens=3)]
    engine = engine_for(model)
    with engine.loaded():
        for _ in range(2):
            completions = completions_of(engine, requests)
    assert (gpu.graphs["captures"], engine.tokens_computed) == (1, 2 * (len(PROMPT) + 2))
    assert_sampled_from(model, requests, completions)


def test_a_graph_that_is_wrong_or_cannot_be_captured_stops_the_run(gpu):
    def run_with(hook):
        engine = engine_for(host_model(**FEW_HEADS))
        engine.decoder.model.model.norm.register_forward_hook(lambda _, __, hidden: hook(hidden))
        completions_of(engine, [request(PROMPT)])

    with pytest.raises(RunError, match=r"(?s)when stream is capturing.*rollout.cuda_graphs=false"):
        run_with(lambda hidden: hidden * hidden.max().item())
    with pytest.raises(RunError, match="other hidden states"):
        run_with(lambda hidden: hidden + torch.cuda.is_current_stream_capturing())


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window", "softcap", "dtype"),
    [(14, 2, 64, None, None, torch.float32), (3, 3, 80, 70, 2.0, torch.float32), (20, 1, 8, 1, None, torch.bfloat16)],
)
def test_the_kernel_against_float64(heads, key_heads, size, window, softcap, dtype):
    torch.manual_seed(0)
    query = torch.randn(heads, 4, size).to(dtype).transpose(0, 1)
    key, value = (3 * torch.randn(2, 300, key_heads, size)).to(dtype)
    paths = [torch.randperm(299)[:length] + 1 for length in (1, 64, 65, 200)]
    key[0] = value[0] = torch.nan  # a slot that was never written
    starts, positions = torch.tensor([0, 1, 65, 130]), torch.tensor([0, 63, 64, 199])
    actual = decode_attention(query, key, value, torch.cat(paths).int(), starts, positions, 0.3, window, softcap)
    for row, path in enumerate(paths):
        k, v = (x[path[-(window or 999) :]].double().repeat_interleave(heads // key_heads, 1) for x in (key, value))
        scores = torch.einsum("hd,khd->hk", query[row].double(), k) * 0.3
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        assert_near(
            actual[row], torch.einsum("hk,khd->hd", scores.softmax(1), v), 1e-5 if dtype == torch.float32 else 1e-2
        )


def test_the_start_up_check_stops_a_wrong_decoding_kernel(monkeypatch):
    selfcheck.check_decoding(torch.device("cpu"), torch.bfloat16, 64, None)
    monkeypatch.setattr(
        "fastragen_kernels.decoding.decode_attention", lambda *arguments: decode_attention(*arguments[:7], None, None)
    )
    with pytest.raises(RunError, match="window 16"):
        selfcheck.check_decoding(torch.device("cpu"), torch.float32, 64, None)
