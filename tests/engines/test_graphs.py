"""Decoding under CUDA graphs, on the simulated device, against the same models on the CPU."""

import copy
import gc
from dataclasses import replace

import pytest
import torch

from fastragen.engines.native import cache, graphs, lanes, states
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.native.passes import Passes
from fastragen.engines.protocol import Sampling
from fastragen.errors import RunError
from fastragen.model.hf.probe import abilities_of, captures_on, decoder_for
from fastragen.startup import selfcheck
from fastragen_kernels.decoding.attention import decode_attention
from fastragen_kernels.decoding.sampling import sample_tokens, truncate
from tests.support.families import TEXT, make_model
from tests.support.generation import PROMPT, assert_logprobs_are_the_models, completions_of, generate, request
from tests.support.simulated.device import simulated_device
from tests.support.simulated.jobs import FEW_HEADS
from tests.support.simulated.places import bare
from tests.support.tiers import slow_case, tiered

MIXTURES = ["gpt_oss", "mixtral", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"]


@pytest.fixture
def gpu(gpu, monkeypatch):
    """Triton's interpreter runs one program at a time, so there are few sequences."""
    monkeypatch.setattr(graphs, "_SMALLEST_BATCH", 2)
    return gpu


def host_model(model_type="qwen2", **changes):
    with bare():
        abilities_of(model := make_model(model_type, **changes))
    return model


def engine_for(model, dtype=torch.float32, cuda_graphs=True, backend="torch", **options):
    """An engine over a copy of the model on the device. Prompts skip Triton by default, as its interpreter is slow."""
    twin = copy.deepcopy(model).cuda()
    for parameter in twin.parameters():
        parameter.data = parameter.data.to(dtype)
    return NativeEngine(decoder_for(twin), 1000, cuda_graphs=cuda_graphs, backend=backend, **options)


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
    monkeypatch.setattr(states, "state_capacity", lambda sequences: 2 + 3 * sequences)
    monkeypatch.setattr(cache, "_FIRST_CAPACITY", 8)
    monkeypatch.setattr(lanes, "_FIRST_SHAPE", (1, 2))
    monkeypatch.setattr("fastragen.engines.native.sharing_runner._LONGEST_WAIT", 3)
    engine = engine_for(host_model(model_type, **FEW_HEADS), kept_cache=1000)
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
    monkeypatch.setattr(cache, "_FIRST_CAPACITY", 8)
    engine = engine_for(host_model(**FEW_HEADS))
    with engine.awake():
        generate(engine, [request(PROMPT[:3], max_tokens=3)])
        monkeypatch.setattr(graphs.DecodeGraphs, "forget", lambda _: None)
        with pytest.raises(RuntimeError, match="freed memory"):
            generate(engine, [request(PROMPT, max_tokens=3)])


@pytest.mark.parametrize(
    ("model_type", "expected"), [slow_case("qwen2", [20, 5, 3, 1]), slow_case("qwen3_5_text", [20, 5, 3, 9])]
)
def test_only_newcomers_run_outside_the_graph(model_type, expected, gpu, monkeypatch):
    """Equal greedy replies give newcomers and running sequences the same tokens, in either order."""
    monkeypatch.setattr("fastragen.engines.native.sharing_runner._LONGEST_WAIT", 1)
    model, passes = host_model(model_type, **FEW_HEADS), []
    with bare():
        plain = NativeEngine(decoder_for(model), 1000)
        (greedy,) = completions_of(plain, [request(PROMPT, temperature=0, max_tokens=12)])
    engine = engine_for(model)
    prefill = Passes._prefill
    monkeypatch.setattr(Passes, "_prefill", lambda *given: passes.append(len(given[2].tokens)) or prefill(*given))
    arrivals = {
        0: request(PROMPT, temperature=0, max_tokens=12),
        2: request(PROMPT + greedy.tokens[:5], temperature=0, max_tokens=7),  # ahead of the first
        3: request([3, 4, 5], 1, max_tokens=4),
        5: request([*PROMPT, greedy.tokens[0]], 2, max_tokens=3),  # wholly cached
    }
    with engine.awake():
        done = {}
        for step in range(13):
            if step in arrivals:
                engine.submit(step, arrivals[step])
            done |= engine.step()
    assert passes == expected
    assert (done[0].tokens, done[2].tokens) == (greedy.tokens, greedy.tokens[5:])
    assert_sampled_from(model, [arrivals[3], arrivals[5]], [done[3], done[5]])


@pytest.mark.slow
def test_a_step_is_launched_before_the_last_is_read_and_waits_for_nothing_else(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_SMALLEST_BATCH", 4)
    engine = engine_for(host_model(**FEW_HEADS), torch.bfloat16, backend="triton")
    samplings = [Sampling(), Sampling(0.0), Sampling(0.5, top_k=40)]
    replays_at_a_token = []
    with engine.awake():
        for key, sampling in enumerate(samplings):
            item = request([key, 8, 9], is_complete=lambda _: replays_at_a_token.append(gpu.graphs["replays"]))
            engine.submit(key, replace(item, sampling=sampling))
        for _ in range(3):
            gpu.clear()
            replays_at_a_token.clear()
            engine.step()
        assert (gpu.graphs, gpu.waits.total(), replays_at_a_token) == ({"replays": 1}, 1, [1, 1, 1])


def test_a_groups_drafts_are_verified_under_a_graph_behind_its_prompt(gpu):
    model = host_model(**FEW_HEADS)
    requests = [request(PROMPT * 2, seed, max_tokens=5) for seed in range(2)]
    with bare():
        right, wrong = (each.tokens for each in completions_of(NativeEngine(decoder_for(model), 1000), requests))
    engine = engine_for(model, drafts=2)
    engine.recall([PROMPT + right, [*PROMPT, *wrong[:2], 7]])
    completions = completions_of(engine, requests)
    assert [completion.tokens for completion in completions] == [right, wrong]
    assert_sampled_from(model, requests, completions)
    assert gpu.graphs["replays"] - gpu.graphs["captures"] == 3, "one fewer than without drafts"


@pytest.mark.parametrize(("kept_cache", "captures"), [(1024, 1), slow_case(1023, 2), slow_case(None, 2)])
def test_graphs_survive_a_sync_that_leaves_the_weights_and_the_cache_in_place(kept_cache, captures, gpu):
    engine, requests = engine_for(host_model(**FEW_HEADS), kept_cache=kept_cache), [request(PROMPT, max_tokens=2)]
    for seed in range(2):
        model = host_model(seed=seed, **FEW_HEADS)
        engine.decoder.model.load_state_dict(copy.deepcopy(model).cuda().state_dict())
        assert_sampled_from(model, requests, completions_of(engine, requests))
    assert gpu.graphs["captures"] == captures


def test_graphs_last_from_a_validation_to_the_next_rollout_but_cached_tokens_do_not(gpu):
    model, requests = host_model(**FEW_HEADS), [request(PROMPT, max_tokens=3)]
    engine = engine_for(model)
    with engine.loaded():
        for _ in range(2):
            completions = completions_of(engine, requests)
    assert (gpu.graphs["captures"], engine.tokens_computed) == (1, 2 * (len(PROMPT) + 2))
    assert_sampled_from(model, requests, completions)


@pytest.mark.slow
@pytest.mark.parametrize("in_the_capture", [False, True])
def test_collecting_an_earlier_engine_does_not_harm_the_graphs_of_the_next(in_the_capture, gpu):
    model, requests = host_model(**FEW_HEADS), [request(PROMPT[:3], max_tokens=2)]
    earlier, engine = [engine_for(model, kept_cache=1024)], engine_for(model, kept_cache=1024)
    expected = completions_of(earlier[0], requests)

    def collect_as_python_may(*_):
        if in_the_capture and torch.cuda.is_current_stream_capturing() and gc.isenabled():
            earlier.clear()
            gc.collect()

    engine.decoder.model.model.norm.register_forward_hook(collect_as_python_may)
    assert completions_of(engine, requests) == expected and gc.isenabled()
    earlier.clear()
    gc.collect()
    assert completions_of(engine, requests) == expected


@pytest.mark.slow
def test_graphs_are_not_given_up_while_one_may_be_running(gpu):
    engine = engine_for(host_model(**FEW_HEADS))
    with engine.awake():
        engine.submit(0, request(PROMPT[:3], max_tokens=9))
        for _ in range(2):
            engine.step()
        gpu.clear()
    assert gpu.waits.total() == 1


def test_a_graph_that_is_wrong_or_cannot_be_captured_stops_the_run(gpu):
    def run_with(hook):
        engine = engine_for(host_model(**FEW_HEADS))
        engine.decoder.model.model.norm.register_forward_hook(lambda _, __, hidden: hook(hidden))
        completions_of(engine, [request(PROMPT)])

    with pytest.raises(RunError, match=r"(?s)when stream is capturing.*rollout.cuda_graphs=false"):
        run_with(lambda hidden: hidden * hidden.max().item())
    with pytest.raises(RunError, match="other hidden states"):
        run_with(lambda hidden: hidden + torch.cuda.is_current_stream_capturing())


def test_the_start_up_check_stops_a_wrong_decoding_kernel(monkeypatch):
    def without_a_window(*arguments):
        return decode_attention(*arguments[:9], None, None)

    selfcheck.check_decoding(torch.device("cpu"), torch.bfloat16, 64, None, heads=(2, 1))
    monkeypatch.setattr("fastragen_kernels.decoding.attention.decode_attention", without_a_window)
    with pytest.raises(RunError, match="window 16"):
        selfcheck.check_decoding(torch.device("cpu"), torch.float32, 64, None, heads=(2, 1))


def test_the_start_up_check_stops_a_kernel_that_keeps_other_sets_than_it_leaves(monkeypatch):
    selfcheck.check_truncation(torch.device("cpu"), 1000)
    monkeypatch.setattr("fastragen_kernels.decoding.sampling.truncate", lambda *own: truncate(*own).roll(1, 0))
    with pytest.raises(RunError, match="top-k and top-p and PyTorch disagree"):
        selfcheck.check_truncation(torch.device("cpu"), 1000)


def test_the_start_up_check_stops_a_wrong_sampling_kernel(monkeypatch):
    def without_top_k(logits, draws):
        return sample_tokens(logits, draws.index_fill(0, torch.tensor(4), 0))

    selfcheck.check_sampling(torch.device("cpu"), 1000)
    monkeypatch.setattr("fastragen_kernels.decoding.sampling.sample_tokens", without_top_k)
    with pytest.raises(RunError, match="sampling kernel and PyTorch disagree"):
        selfcheck.check_sampling(torch.device("cpu"), 1000)
