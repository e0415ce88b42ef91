"""Fused layers against transformers' own. Inductor compiles them to C++ here, so these tests need a compiler."""

import copy
import json
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters
from transformers.models.qwen2 import modeling_qwen2

from fastragen.engines.native.engine import NativeEngine
from fastragen.errors import RunError, UserError
from fastragen.model.hf import fusion
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from fastragen_kernels.tree.forest import Target
from tests.support.families import TEXT, make_model
from tests.support.generation import PROMPT, assert_logprobs_are_the_models, generate, request
from tests.support.helpers import ROOT
from tests.support.jobs import run
from tests.support.scoring import check_against_plain_scoring
from tests.support.synthetic import random_model, save_model
from tests.support.tiers import tiered
from tests.support.training import make_trainer, train

ALL_THREE = {"norm", "rotary embedding", "gated activation"}
FUSED = {
    "gemma4_text": {"norm", "gated activation"},
    "gpt2": set(),
    "gpt_oss": {"norm", "rotary embedding"},
    "lfm2": {"norm", "rotary embedding"},
    "nemotron": {"rotary embedding"},
    "nemotron_h": {"norm"},
    "gpt_neox": {"rotary embedding"},
    "phi": {"rotary embedding"},
    "mixtral": {"norm", "rotary embedding"},
    "qwen3_moe": {"norm", "rotary embedding"},
    "stablelm": {"rotary embedding", "gated activation"},
}


@pytest.fixture
def calls(monkeypatch):
    """The names of the fused functions that ran compiled."""
    names, original = set(), fusion.RowFunction.run
    monkeypatch.setattr(fusion.RowFunction, "run", lambda *given: names.add(given[0].name) or original(*given))
    return names


@pytest.fixture
def fresh_graphs():
    """Compiled functions are kept for the whole process."""
    caches = fusion._fused_norm, fusion._fused_gate, fusion._with_fused_rotary
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def with_trained_norms(model):
    """They start at 1 or at 0, which would hide a weight that is left out."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, 0.5, 0.3)
    return model


def fused_copy(model):
    fusion.fuse_layers(fused := copy.deepcopy(model))
    return fused


@pytest.mark.parametrize("model_type", tiered(TEXT, slow=["qwen2"]))
def test_values_gradients_and_decoding_are_the_unfused_models(model_type, calls):
    model = with_trained_norms(make_model(model_type))
    fused = fused_copy(model)
    check_against_plain_scoring(model, [1, 30, 1000], scored_by=fused)
    assert calls == FUSED.get(model_type, ALL_THREE)
    requests = [request(PROMPT[: 5 + seed], seed, 2 + seed) for seed in range(3)]
    with (engine := NativeEngine(decoder_for(fused), 1000)).awake():
        completions = generate(engine, requests)
    assert_logprobs_are_the_models(model, requests, completions)


def test_other_models_in_the_process_are_left_alone(calls):
    original = modeling_qwen2.apply_rotary_pos_emb
    fused_copy(model := random_model())
    model(torch.tensor([PROMPT]))
    assert not calls
    assert modeling_qwen2.apply_rotary_pos_emb is original


@pytest.mark.slow
def test_a_new_token_count_never_recompiles_and_scoring_uses_the_training_graphs():
    scorer, graphs = Scorer(decoder_for(fused_copy(random_model())), 10**4), []
    for tokens in (32, 1, 2, 8, 16, 48, 129, 2000):  # some equal a width, which a compiler might take for a rule
        targets = [Target([7] * (tokens + 1), range(1 + tokens // 2, tokens + 1))]
        for _, hidden in scorer.sweep(targets, lambda inputs: inputs.hidden):
            hidden.sum().backward()
        graphs.append(counters["stats"]["unique_graphs"])
        scorer.logprobs(targets)
    assert graphs[0] > 0
    assert {*graphs, counters["stats"]["unique_graphs"]} == {graphs[0]}


@pytest.mark.slow
def test_the_engine_copies_no_columns_and_compiles_once_for_any_number_of_rows(monkeypatch):
    model, copied, graphs = with_trained_norms(make_model("qwen3")), [], []
    engine = NativeEngine(decoder_for(fused_copy(model)), 1000)
    call = fusion.RowFunction.__call__

    def watching(function, rows, weights=()):
        given = {tensor.untyped_storage().data_ptr() for tensor in rows}
        with patch.object(fusion, "_plain", wraps=fusion._plain) as plain:
            results = call(function, rows, weights)
        read = {arguments[0].untyped_storage().data_ptr() for arguments, _ in plain.call_args_list}
        copied.append((function.name, not all(tensor.is_contiguous() for tensor in rows), not given <= read))
        return results

    monkeypatch.setattr(fusion.RowFunction, "__call__", watching)
    for count in (2, 3, 8, 64):
        requests = [request([seed + 10, *PROMPT], seed, 3) for seed in range(count)]
        with engine.awake():
            completions = generate(engine, requests)
        assert_logprobs_are_the_models(model, requests[:3], completions[:3])
        graphs.append(counters["stats"]["unique_graphs"])
    assert len(set(graphs)) == 1
    assert {name for name, is_strided, _ in copied if is_strided} == {"norm", "gated activation"}
    assert not any(is_copied for *_, is_copied in copied)
    assert not fusion.RowFunction.reads_columns


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_graphs")
def test_neither_a_single_key_head_nor_a_late_import_recompiles(monkeypatch):
    """One head leaves an odd stride behind Gemma's key norm, and importing a model registers a type with PyTorch."""
    real_compile = torch.compile

    def compile_without_inductor(function, options, **rest):
        return real_compile(function, backend="eager", options={"guard_filter_fn": options["guard_filter_fn"]}, **rest)

    monkeypatch.setattr(torch, "compile", compile_without_inductor)
    scorer = Scorer(decoder_for(fused_copy(random_model("gemma3_text", num_key_value_heads=1))), 10**4)
    graphs = set()
    for tokens in (20, 21, 22):
        for _, hidden in scorer.sweep([Target([7] * tokens, range(1, tokens))], lambda inputs: inputs.hidden):
            hidden.sum().backward()
        graphs.add(counters["stats"]["unique_graphs"])
        torch.utils._pytree.register_pytree_node(type("Output", (), {}), lambda _: ([], None), lambda *_: None)
    assert len(graphs) == 1


@pytest.mark.slow
def test_inductors_triton_kernels_at_the_papers_shape():
    """What a GPU would run: a kernel for each tensor written, no recompiling, and code that compiles for an H100."""
    result = subprocess.run([sys.executable, "-m", "bench.fused_offline"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["graphs"] == 6
    assert found["kernels"] == 1 + 2 + 2 + 2 + 1 + 1  # norm, rotary and gate, each forward and backward
    compiling = [sys.executable, "-m", "bench.fused_offline", *found["files"]]
    result = subprocess.run(compiling, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("compiled for sm90") == found["kernels"]


@pytest.mark.slow
def test_a_fused_run_equals_an_unfused_one(make_config, tmp_path, calls):
    settings = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "collapse": {"every": 1}, "eval": {"every": 2}}
    settings["parallel"] = {"cpu_offload": True}  # so that the engine has a copy of its own
    plain = train(make_config(**settings, train={"lr": 1e-4}, output_dir=str(tmp_path / "plain")))
    assert not calls
    fused = train(make_config(**settings, train={"lr": 1e-4, "fuse_layers": True, "activation_checkpointing": True}))
    assert calls == ALL_THREE
    for row, expected in zip(fused, plain, strict=True):
        untimed = {key: value for key, value in expected.items() if not key.startswith("time/")}
        assert {key: row[key] for key in untimed} == pytest.approx(untimed, rel=1e-3, abs=1e-4)


def off_by_a_tenth(function):
    return lambda *tensors: tuple(1.1 * result for result in function(*tensors))


@pytest.mark.parametrize(
    ("compile_function", "message"),
    [
        (off_by_a_tenth, "The fused norm and PyTorch disagree"),
        (lambda f: off_by_a_tenth(f) if hasattr(f, "func") else f, "backward pass and PyTorch disagree"),
        (lambda _: lambda *_: subprocess.run("no-such-compiler"), "The fused norm failed to run on this device"),
    ],
    ids=["forward", "backward", "no compiler"],
)
@pytest.mark.usefixtures("fresh_graphs")
def test_a_wrong_kernel_stops_the_start_and_names_the_key(make_config, monkeypatch, compile_function, message):
    monkeypatch.setattr(fusion, "compile_function", compile_function)
    with pytest.raises(RunError, match=f"(?s){message}.*train.fuse_layers=false"):
        make_trainer(make_config(train={"fuse_layers": True}))


def test_an_untested_architecture_is_refused(make_config, tmp_path):
    model = {"name": save_model(tmp_path / "m", random_model("olmo"))}
    with pytest.raises(UserError, match=r"train.fuse_layers=auto"):
        make_trainer(make_config(model=model, train={"fuse_layers": True}))


def test_a_cpu_needs_no_compiler_by_default(make_config, tmp_path):
    without = {"PATH": str(tmp_path), "CC": "missing", "CXX": "missing", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")}
    assert "fused" not in run(make_config(), environment=without)
