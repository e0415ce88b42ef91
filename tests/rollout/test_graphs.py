"""Decoding under CUDA graphs, with the capture played by a recording of PyTorch's operators."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastragen.errors import RunError
from fastragen.model.probe import decoder_for
from fastragen.rollout.engines import Sampling
from fastragen.rollout.engines.native import NativeEngine, graphs, state_cache
from fastragen.rollout.engines.native.prefix_cache import PrefixCache
from fastragen.rollout.engines.native.shared import SharedPrefixes
from fastragen.startup import selfcheck
from fastragen_kernels._triton.decode import decode_attention
from tests.support.counting import Counter
from tests.support.families import TEXT, make_model
from tests.support.generation import PROMPT, assert_logprobs_are_the_models, generate, request
from tests.support.helpers import assert_near
from tests.support.synthetic import random_model


class Recording(TorchDispatchMode):
    """As under a graph, a replay runs no Python of the model's, and reads and writes the very same tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        by_number = operator is torch.ops.aten.index.Tensor and arguments[1][0].dtype != torch.bool
        if (waits and not by_number) or operator is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{operator} waits for the device, or copies from the host")
        self.calls.append((operator, arguments, keywords or {}, result := operator(*arguments, **keywords or {})))
        return result

    def replay(self):
        self.replays += 1
        for operator, arguments, keywords, result in self.calls:
            if not operator.is_view:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **keywords)), strict=True):
                    old.copy_(new)


@pytest.fixture
def recordings(monkeypatch):
    made = []

    def capture(step, _):
        with Recording() as recording:
            hidden = step()
        made.append(recording)
        return recording.replay, hidden

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(graphs, "_SMALLEST_BATCH", 2)
    return made


@pytest.mark.parametrize("model_type", TEXT)
def test_every_architecture_can_be_captured(model_type, recordings):
    model = make_model(model_type)
    assert decoder_for(model).abilities.can_capture
    engine, requests = NativeEngine(decoder_for(model), 1000, cuda_graphs=True), [request(PROMPT, max_tokens=3)]
    with engine.awake():
        completions = generate(engine, requests)
    assert_logprobs_are_the_models(model, requests, completions)
    assert [recording.replays for recording in recordings] == [1 + 2]


@pytest.mark.parametrize("model_type", ["qwen2", "lfm2"])
def test_arrivals_departures_a_growing_cache_and_new_weights(model_type, recordings, monkeypatch):
    monkeypatch.setattr(state_cache, "state_capacity", lambda sequences: 2 + 3 * sequences)
    monkeypatch.setattr(PrefixCache.__init__, "__defaults__", (8, 0))
    monkeypatch.setattr("fastragen.rollout.engines.native.shared._LONGEST_WAIT", 3)
    model = make_model(model_type)
    engine, plain = (NativeEngine(decoder_for(model), 1000, cuda_graphs=on) for on in (True, False))
    requests = [request([*PROMPT[:2], seed], seed, 6 - seed) for seed in range(3)]
    for seed in range(2):
        model.load_state_dict(make_model(model_type, seed=seed).state_dict(), assign=True)  # at other addresses
        with engine.awake():
            done, waiting = {}, list(enumerate(requests))
            while len(done) < len(requests):
                if waiting:
                    engine.submit(*waiting.pop(0))
                done |= engine.step()
        with plain.awake():
            assert [completion.tokens for completion in generate(plain, requests)] == [done[n].tokens for n in range(3)]
        assert_logprobs_are_the_models(model, requests, [done[n] for n in range(3)])
    assert sum(recording.replays for recording in recordings) > 2 * len(recordings) > 4


@pytest.mark.parametrize(("model_type", "expected"), [("qwen2", [20, 4, 3, 1]), ("qwen3_5_text", [20, 4, 3, 9])])
def test_only_newcomers_run_outside_the_graph(model_type, expected, recordings, monkeypatch):
    """Equal greedy replies make newcomers and running sequences want the same slots, in either order."""
    monkeypatch.setattr("fastragen.rollout.engines.native.shared._LONGEST_WAIT", 1)
    model, passes = make_model(model_type), []
    with (plain := NativeEngine(decoder_for(model), 1000)).awake():
        (greedy,) = generate(plain, [request(PROMPT, temperature=0, max_tokens=12)])
    engine = NativeEngine(decoder_for(model), 1000, cuda_graphs=True)
    prefill = SharedPrefixes._prefill
    monkeypatch.setattr(
        SharedPrefixes, "_prefill", lambda *given: passes.append(len(given[1].tokens)) or prefill(*given)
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
    assert_logprobs_are_the_models(model, [arrivals[3], arrivals[5]], [done[3], done[5]])


def test_a_step_waits_for_the_device_once_however_it_samples(monkeypatch):
    monkeypatch.setattr(graphs.DecodeGraphs, "_checked_capture", lambda _, step: (step, step().zero_()))
    engine = NativeEngine(decoder_for(random_model().bfloat16()), 1000, cuda_graphs=True)
    samplings = [Sampling(), Sampling(0.0), Sampling(0.5, top_p=0.9, top_k=40)]
    with Counter() as counter, engine.awake():
        for step in range(4):
            engine.submit(step, replace(request([step, 8, 9]), sampling=samplings[step % 3]))
            with counter.counting() as tally:
                engine.step()
            assert tally.syncs == 1 or step == 1  # which captures


def test_graphs_last_from_a_validation_to_the_next_rollout_but_cached_tokens_do_not(recordings):
    model, requests = random_model(), [request(PROMPT, max_tokens=3)]
    engine = NativeEngine(decoder_for(model), 1000, cuda_graphs=True)
    with engine.loaded():
        for _ in range(2):
            with engine.awake():
                completions = generate(engine, requests)
    assert (len(recordings), engine.tokens_computed) == (1, 2 * (len(PROMPT) + 2))
    assert_logprobs_are_the_models(model, requests, completions)


def test_a_graph_that_is_wrong_or_cannot_be_captured_stops_the_run(recordings, monkeypatch):
    def run(model):
        with (engine := NativeEngine(decoder_for(model), 1000, cuda_graphs=True)).awake():
            generate(engine, [request(PROMPT)])

    (model := random_model()).model.norm.register_forward_hook(lambda _, __, hidden: hidden * hidden.max().item())
    with pytest.raises(RunError, match=r"(?s)waits for the device.*rollout.cuda_graphs=false"):
        run(model)
    monkeypatch.setattr(Recording, "replay", lambda _: None)
    with pytest.raises(RunError, match="other hidden states"):
        run(random_model())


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
