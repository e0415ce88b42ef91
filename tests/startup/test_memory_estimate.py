"""The memory estimate, the settings that follow from it, and `fastragen plan`. bench/ compares it with whole runs."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

import fastragen
from fastragen.cli.program import main
from fastragen.config.loading import load_config
from fastragen.distributed.world import World
from fastragen.engines.native.engine import NativeEngine
from fastragen.errors import RunError
from fastragen.model import scoring
from fastragen.model.hf.anatomy import decoder_layers
from fastragen.model.hf.fusion import fuse_layers
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from fastragen.startup import preflight
from fastragen.startup.assembly import trial_pass
from fastragen.startup.choices import choose, describe_settings, recomputation_rule
from fastragen.startup.machine import GIB, Machine, device_memory
from fastragen.startup.shape import model_shape
from fastragen_kernels.tree.forest import Target
from fastragen_kernels.tree.pieces import Load
from tests.support.families import RECURRENT, TEXT, make_model
from tests.support.generation import PROMPT, generate, request
from tests.support.synthetic import QWEN25_05B, QWEN25_3B, QWEN35_08B, TINY, random_model
from tests.support.tiers import slow_case
from tests.support.training import make_trainer, train

LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072,
}  # fmt: skip
QWEN3_17B = {"intermediate_size": 6144, "num_hidden_layers": 28, "num_key_value_heads": 8}
QWEN3_LARGE = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_30B = {
    "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
    "num_hidden_layers": 48, "num_key_value_heads": 4,
}  # fmt: skip
MODELS = {
    "0.5B": AutoConfig.for_model("qwen2", **TINY | QWEN25_05B),
    "3B": AutoConfig.for_model("qwen2", **TINY | QWEN25_3B),
    "8B": AutoConfig.for_model("llama", **LLAMA_8B),
    "Qwen3": AutoConfig.for_model("qwen3", **TINY | QWEN25_3B | QWEN3_17B),
    "Qwen3-8B": AutoConfig.for_model("qwen3", **QWEN3_LARGE | QWEN3_8B),
    "Qwen3-30B-A3B": AutoConfig.for_model("qwen3_moe", **QWEN3_LARGE | QWEN3_30B),
    "windowed": AutoConfig.for_model("mistral", **LLAMA_8B, sliding_window=1024),
    "Qwen3.5": AutoConfig.for_model(
        "qwen3_5_text", **TINY | QWEN35_08B | {"hidden_size": 2048, "intermediate_size": 6144}
    ),
    "mamba": AutoConfig.for_model("mamba", num_hidden_layers=2),
}
H100 = Machine(True, 1, 1, 79 * GIB, 79 * GIB, torch.bfloat16, "native", "triton")
CPU = Machine(False, 1, 1, GIB, GIB, torch.float32, "native", "torch")

# 20 calls behind a prompt of 16,000 tokens. With 400 tokens a call, an engine's 16 episodes reach 144,000.
AGENT = ["rollout.max_turns=20", "rollout.max_tokens=144", "rollout.max_context=24000", "rollout.engine=vllm"]
NODE = {"ranks": 8, "shards": 8, "engine": "vllm"}


def estimate(model, *overrides, preset="sokoban", machine=H100, frozen=False, **changes):
    config = load_config(preset, overrides)
    return choose(config, model_shape(config, MODELS[model], frozen), replace(machine, **changes))


def test_parameters_are_counted_as_published():
    shape = estimate("3B").shape
    assert (shape.whole.trained, shape.head.total, shape.mlp_width) == (3_085_938_688, 151936 * 2048, 11008)
    assert estimate("8B").shape.whole.total == 8_030_261_248
    assert estimate("Qwen3-30B-A3B").shape.whole.total == 30_532_122_624
    assert estimate("3B", "lora.rank=16").shape.whole.trained == 29_933_568


@pytest.mark.parametrize(("model_type", "fused"), [*((name, False) for name in TEXT), slow_case("qwen2", True)])
def test_the_activations_are_those_that_autograd_saves(model_type, fused):
    """The tiny models' odd proportions make this harder than real ones do. Too low an estimate is the worse error."""
    ungrouped = {"num_key_value_heads": 4}  # these have no such option, and ignore the tiny models' value
    model = make_model(model_type, **ungrouped if model_type in ("gpt2", "gpt_neox") else {})
    if model_type == "qwen3_5_text":  # its mixture keeps the tiny proportions
        model = random_model(model_type, **QWEN35_08B | {"num_hidden_layers": 4, "vocab_size": 384})
    if fused:
        fuse_layers(model)
    config = load_config("quickstart", [f"train.fuse_layers={fused}"])
    guess = choose(config, model_shape(config, model.config), CPU)
    targets = [Target([1] * 150 + [own] * 151, range(1, 301)) for own in (2, 3)]
    weights, saved, inside = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}, []

    def save(tensor):
        if inside and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    for layer in decoder_layers(model):
        layer.register_forward_pre_hook(lambda *_: inside.append(True))
        layer.register_forward_hook(lambda *_: inside.clear())
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        kept = list(Scorer(decoder_for(model), 1000).sweep(targets, lambda inputs: inputs.hidden))
    assert len(kept) == 1
    assert 0.93 < guess.activations(Load(450, 0)) / sum(saved.values()) < 1.25


@pytest.mark.parametrize(
    ("found", "budget", "recompute", "keep", "sleeps"),
    [
        (lambda: estimate("3B"), 4096, False, True, True),
        (lambda: estimate("3B", engine="vllm"), 4096, False, True, True),
        (lambda: estimate("0.5B", engine="vllm"), 16384, False, True, False),
        (lambda: estimate("3B", ranks=8, shards=8), 16384, False, False, True),
        (lambda: estimate("3B", available=64 * GIB), 8192, True, True, True),
        (lambda: estimate("3B", available=58 * GIB), 8192, True, False, True),
        (lambda: estimate("8B", "parallel.cpu_offload=true"), 4096, False, True, True),
        (lambda: estimate("3B", "train.token_budget=9000"), 9000, True, True, True),
        (lambda: estimate("3B", "train.activation_checkpointing=true"), 16384, True, True, True),
        (lambda: estimate("0.5B", "rollout.vllm_sleep=true", engine="vllm"), 16384, False, True, True),
    ],
)
def test_auto_takes_the_fastest_settings_that_fit(found, budget, recompute, keep, sleeps):
    found = found()
    settings = found.settings
    assert (settings.token_budget, settings.recompute) == (budget, recompute)
    assert (settings.keep_gathered, settings.vllm_sleeps, settings.fuse_layers) == (keep, sleeps, True)
    assert sum(found.update().values()) <= 0.92 * found.machine.available


@pytest.mark.parametrize(
    ("model", "overrides", "changes", "keeps"),
    [
        ("0.5B", [], {}, True),
        ("3B", [], {"ranks": 8, "shards": 8, "available": 140 * GIB}, True),
        ("3B", [], {}, False),  # its update fills the GPU
        ("0.5B", ["rollout.cuda_graphs=false"], {}, False),
        ("0.5B", [], {"engine": "vllm"}, False),
        ("0.5B", [], {"kernels": "torch"}, False),
        ("0.5B", [], {"can_capture": False}, False),
        ("0.5B", [], {"frozen": True}, False),
        ("0.5B", ["train.token_budget=100000", "train.mini_batch=128"], {}, False),  # more passes would recompute
        ("mamba", [], {}, False),
    ],
)
def test_the_engine_is_kept_only_where_the_update_loses_nothing(model, overrides, changes, keeps):
    found = estimate(model, *overrides, **changes)
    without = estimate(model, *overrides, "rollout.cuda_graphs=false", **changes)
    assert found.settings == replace(without.settings, keeps_engine=keeps)
    assert (found.kept_cache is not None) == ("keeps its memory" in describe_settings(found)) == keeps
    if keeps:
        update, rollout = found.phases.values()
        assert update["the engine's weights"] == 2 * found.shape.whole.total
        assert update["KV cache"] == rollout["KV cache"]
        assert found.kept_cache <= found.cache_limit
        assert sum(update.values()) <= 0.9 * found.usable
        assert not found.must_recompute(Load(found.settings.token_budget, found.episode_tokens))


def test_a_pass_beside_a_kept_engine_recomputes_sooner():
    kept, freed = estimate("0.5B"), estimate("0.5B", "rollout.cuda_graphs=false")
    loads = [Load(tokens, 0) for tokens in range(1024, 100_000, 1024)]
    assert sum(map(kept.must_recompute, loads)) > sum(map(freed.must_recompute, loads))


def test_the_cache_may_fill_what_the_rollout_leaves():
    found, layer = estimate("3B"), 2 * 2 * 128 * 2  # the bytes of a token's keys and values
    others = sum(found.phases["rollout"].values()) - found.rollout()["KV cache"]
    assert 0 <= found.usable - others - found.cache_limit * (36 + 1) * layer < (36 + 1) * layer
    assert estimate("3B", available=GIB).cache_limit == 5 * (400 + 256)
    assert estimate("3B", "rollout.max_context=24000", available=GIB).cache_limit == 24_000
    assert replace(found, shape=replace(found.shape, attention=())).cache_limit > 10**9


def test_vllms_share_holds_the_episodes_of_an_agent_where_a_fixed_one_starved():
    fixed = estimate("Qwen3-8B", *AGENT, "rollout.gpu_memory=0.35", **NODE)
    assert (fixed.settings.vllm_share, fixed.fits, fixed.cache_starves) == (0.35, True, True)
    assert fixed.cache_tokens[0] < 78_000
    found = estimate("Qwen3-8B", *AGENT, "eval.every=0", **NODE)
    held, needed = found.cache_tokens
    assert (needed, found.fits, found.cache_starves) == (16_000 + 16 * 20 * 400, True, False)
    assert held == pytest.approx(1.5 * needed, rel=0.03)
    # What is left of the share after the weights and a cache of 144 KiB a token is for vLLM's own work.
    assert 2 * GIB < found.rollout()["vLLM"] - 2 * 8_190_735_360 - held * 144 * 1024 < 5 * GIB


@pytest.mark.parametrize(
    ("change", "needed"),
    [
        ("rollout.max_active=4", 16_000 + 4 * 8000),
        ("rollout.tensor_parallel=2", 2 * 16_000 + 32 * 8000),
        ("rollout.group_size=4", 16_000 + 4 * 8000),
        ("rollout.max_context=null", 16 * 8000),
        ("filter.screen=true", 4 * 16_000 + (16 + 3 * 4) * 8000),
        ("sft.data=expert", 64 * 24_000),  # it only validates, and 512 episodes have a prompt each
    ],
)
def test_the_cache_is_for_what_one_engine_plays_at_once(change, needed):
    assert estimate("Qwen3-8B", *AGENT, change, **NODE).cache_tokens[1] == needed


def test_a_token_takes_less_of_the_cache_outside_a_window_and_on_more_gpus():
    def per_token(model, *changes):
        needs = estimate(model, *changes, **NODE).vllm
        return needs.cache_bytes(needs.main_play) / needs.main_play.tokens

    assert per_token("8B") == 32 * 2 * 8 * 128 * 2
    assert per_token("windowed") == pytest.approx(per_token("8B") * 1024 / 3280)
    by_ranks = [per_token("Qwen3-30B-A3B", f"rollout.tensor_parallel={ranks}") for ranks in (1, 4, 8)]
    assert by_ranks == [96 * 1024, 24 * 1024, 24 * 1024]  # it has four key heads


@pytest.mark.parametrize("sleep", ["auto", "true", "false"])
@pytest.mark.parametrize("free", [72, 79])
def test_vllms_share_ends_at_what_the_trainer_and_other_processes_leave(sleep, free):
    found = estimate("3B", "rollout.max_turns=32", f"rollout.vllm_sleep={sleep}", engine="vllm", available=free * GIB)
    assert (found.fits, found.cache_starves, found.settings.vllm_sleeps) == (True, True, sleep != "false")
    assert found.settings.token_budget >= 4096
    beside_vllm = found.phases["rollout" if found.settings.vllm_sleeps else "update"]
    assert 0 <= 0.92 * free - sum(beside_vllm.values()) / GIB < 0.79  # a share is a whole number of percent


def test_a_windowed_models_share_passes_vllms_own_check_at_start_up():
    """vLLM wants room for a window and two passes of 16,384, in each layer of 4 KiB a token."""
    found = estimate("windowed", "rollout.max_context=65536", "rollout.max_active=4", "eval.every=0", **NODE)
    needed = 32 * 4096 * (1023 + 2 * 16384)
    assert found.rollout()["vLLM"] >= found.vllm.least >= found.vllm.without_cache + needed


def test_an_evaluation_is_sized_for_all_its_samples(make_config, monkeypatch):
    sized, fit = [], preflight.fit_to_memory
    spy = "fastragen.evaluation.fit_to_memory"
    monkeypatch.setattr(spy, lambda *arguments: sized.append(fit(*arguments)) or sized[-1])
    summary = fastragen.evaluate(make_config(eval={"episodes": 2}, rollout={"prompts": 1}), samples=3)
    assert [own._active_episodes for own in sized] == [summary["val/episodes"]] == [6]


def test_a_validation_is_sized_for_all_its_samples_which_share_their_prompts():
    small = "rollout.prompts=1", "rollout.group_size=2"
    cases = [(*small, f"eval.episodes={tasks}", f"eval.samples={k}") for tasks, k in ((8, 1), (8, 8), (64, 1))]
    once, sampled, many = (estimate("8B", *case, *AGENT, **NODE).vllm.validation for case in cases)
    assert once.episodes * 8 == sampled.episodes == many.episodes
    assert once.tokens < sampled.tokens < many.tokens
    once, sampled, many = (sum(estimate("0.5B", *case).rollout().values()) for case in cases)
    assert once < sampled == many


def test_a_small_rollout_still_leaves_an_episode_the_models_whole_context():
    found = estimate("8B", "rollout.max_turns=1", "eval.every=0", **NODE)
    assert found.cache_tokens[1] < 131072 < found.cache_tokens[0]


@pytest.mark.parametrize(("share", "warns"), [(0.35, True), ("auto", False)])
def test_a_run_says_when_vllms_cache_would_starve(monkeypatch, caplog, share, warns):
    config = load_config("sokoban", [*AGENT, f"rollout.gpu_memory={share}"])
    monkeypatch.setattr(preflight, "device_memory", lambda *_: (79 * GIB, 79 * GIB))
    node = SimpleNamespace(size=8, local_size=8, gather=lambda value: [value] * 8)
    on_a_gpu = {"device": torch.device("cuda"), "dtype": torch.bfloat16, "engine": "vllm", "kernels": "triton"}
    on_a_gpu["cuda_graphs"] = False
    preflight.fit_to_memory(config, SimpleNamespace(shape=model_shape(config, MODELS["Qwen3-8B"]), **on_a_gpu), node)
    assert ("can reach 144,000. If they do, it starves" in caplog.text) == warns


def test_a_cpu_chooses_alike_whatever_its_memory():
    small, large = (estimate("3B", machine=CPU, available=gib * GIB) for gib in (1, 1000))
    assert small.settings == large.settings
    assert (small.settings.token_budget, small.settings.recompute, small.settings.fuse_layers) == (4096, False, False)
    assert (small.fits, large.fits) == (False, True)


def test_only_the_passes_that_would_not_fit_are_recomputed():
    rule = recomputation_rule(estimate("3B"))
    assert not rule(Load(4096, 0))
    assert rule(Load(4096, 100_000))  # behind a long trunk
    assert recomputation_rule(estimate("3B", "train.activation_checkpointing=false")) is None
    assert recomputation_rule(estimate("mamba"))(Load(1, 0))
    assert not estimate("mamba").settings.fuse_layers


def test_a_run_that_recomputes_some_passes_has_the_same_gradients(make_config, tmp_path, monkeypatch):
    settings = {"train": {"token_budget": 150, "steps": 1}, "env": {"prompt_words": 0}}
    expected = train(make_config(**settings, output_dir=str(tmp_path / "plain")))
    decisions, recomputed, checkpoint = [], [], scoring.checkpoint

    def every_other(_):
        decisions.append(len(decisions) % 2 == 0)
        return decisions[-1]

    monkeypatch.setattr("fastragen.startup.assembly.recomputation_rule", lambda _: every_other)
    monkeypatch.setattr(scoring, "checkpoint", lambda *a, **k: recomputed.append(1) or checkpoint(*a, **k))
    assert train(make_config(**settings))[0]["train/grad_norm"] == expected[0]["train/grad_norm"] > 0
    assert 0 < len(recomputed) == 2 * sum(decisions) < 2 * len(decisions)


@pytest.mark.slow
def test_the_presets_fit_where_they_say():
    card = {"memory": 24 * GIB, "available": int(23.1 * GIB), "preset": "sokoban-24gb"}
    assert estimate("3B", engine="vllm", **card).fits
    assert estimate("3B", engine="native", **card).fits
    assert estimate("3B", "lora.rank=null", engine="vllm", frozen=True, **card).fits  # its evaluation
    for model in ("Qwen3", "Qwen3.5"):
        for engine in ("vllm", "native"):
            assert estimate(model, preset=f"sokoban-{model.lower()}", engine=engine).fits


def test_what_other_processes_hold_and_a_memory_limit_are_left_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (50 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GIB)
    for fraction, available in ((1.0, 51), (0.5, 40)):
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _, fraction=fraction: fraction)
        assert device_memory(torch.device("cuda"), World()) == (80 * GIB, available * GIB)


def test_a_run_prints_its_estimate_and_goes_on_if_that_is_too_much(make_config, monkeypatch, capsys, caplog):
    monkeypatch.setattr(preflight, "device_memory", lambda *_: (GIB // 10, GIB // 10))
    assert len(train(make_config())) == 2
    assert "Estimated memory for each process: 0.5 GiB in the update" in capsys.readouterr().out
    assert "may not fit in memory. `fastragen plan`" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [{"name": "ppo", "kl_coef": 0.1, "credit": "turn"}, {"name": "rloo"}])
def test_the_trial_pass_fills_the_budget_and_leaves_no_trace(make_config, tmp_path, algorithm):
    expected = train(make_config(algorithm=algorithm, output_dir=str(tmp_path / "plain")))
    trainer, passes = make_trainer(make_config(algorithm=algorithm, train={"token_budget": 4096})), []
    embeddings = trainer.parts.policy.decoder.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel())):
        trial_pass(trainer.learner, 2 * 4096, context=2048)
    assert passes == [4092, 4092]
    for row, other in zip(trainer.run(), expected, strict=True):
        assert all(value == other[key] for key, value in row.items() if not key.startswith("time/"))


def test_on_a_gpu_a_full_pass_that_does_not_fit_names_the_keys(make_config, monkeypatch):
    asked = []
    monkeypatch.setattr("fastragen.trainer.fit_to_memory", lambda *_: estimate("3B", "train.fuse_layers=false"))
    monkeypatch.setattr(
        "fastragen.trainer.trial_pass", lambda _, tokens, __: asked.append(tokens) or torch.empty(2**60)
    )
    with pytest.raises(RunError, match=r"train.token_budget.*parallel.keep_gathered=false and rollout.vllm_sleep=true"):
        make_trainer(make_config())
    assert asked == [2 * 16384]


def test_the_trial_is_no_larger_than_a_ranks_share_of_a_mini_batch(make_config, monkeypatch):
    asked = []
    found = estimate("3B", "train.fuse_layers=false", ranks=32, shards=8)
    monkeypatch.setattr("fastragen.trainer.fit_to_memory", lambda *_: found)
    monkeypatch.setattr("fastragen.trainer.trial_pass", lambda _, tokens, __: asked.append(tokens))
    make_trainer(make_config())
    assert (found.settings.token_budget, asked) == (16384, [5 * (400 + 256)])


def test_sizes_can_differ_by_layer():
    sizes = {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 384}
    model = AutoConfig.for_model("gemma4_text", **TINY, **sizes, layer_types=["sliding_attention", "full_attention"])
    assert [layer.head_size for layer in model_shape(load_config("quickstart"), model).attention] == [8, 16]


@pytest.mark.parametrize("model_type", [*RECURRENT, "gemma4_text"])
def test_the_engines_keys_and_states_are_as_large_as_estimated(model_type):
    model, config = make_model(model_type), load_config("quickstart")
    guess = choose(config, model_shape(config, model.config), CPU)
    with (engine := NativeEngine(decoder_for(model), 100)).awake():
        generate(engine, [request(PROMPT)])
        cache = engine._runner.cache
        assert sum(pool[0].nbytes for pool in cache._pools.values()) == guess._cache_per_token
        assert sum(pool[0].nbytes for pool in cache.states._pools.values()) == guess._state_bytes


@pytest.fixture
def plan(tmp_path, capsys):
    """`fastragen plan` on a folder that holds a config.json and nothing else."""

    def run(model, *arguments, preset="sokoban", status=0):
        MODELS[model].save_pretrained(tmp_path / model)
        assert main(["plan", preset, f"model.name={tmp_path / model}", *arguments]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run


def test_plan_for_one_h100(plan):
    found = plan("3B", "--gpus", "1", "--gpu-memory", "80", "--json")
    assert (found["version"], found["fits"], found["remedies"]) == (1, True, [])
    assert found["peak_gib"] == pytest.approx(sum(found["phases"]["update"].values()), abs=0.05)
    assert found["phases"]["update"]["weights and optimizer"] == round(12 * 3_085_938_688 / GIB, 2)
    assert f"It fits: the peak of {found['peak_gib']:.1f} GiB" in plan("3B", "--gpus=1")
    assert plan("3B", "--json")["gpus"] == 0
    assert found["host_gib"] == pytest.approx(2 * 4 * 151936 * 2048 / GIB, abs=0.05)  # two copies of the embeddings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "preset", "arguments", "first"),
    [
        ("3B", "sokoban-ppo", ["--gpus=1"], ["--gpus=2"]),
        ("3B", "sokoban", ["--gpu-memory=24", "rollout.max_active=32"], ["--gpus=8"]),
        ("3B", "sokoban", ["--gpus=1", "train.token_budget=200000"], ["train.token_budget=auto"]),
        ("8B", "sokoban", ["--gpus=8", "rollout.engine=vllm", "rollout.gpu_memory=0.15"], ["rollout.gpu_memory=auto"]),
        ("Qwen3-30B-A3B", "sokoban", ["--gpus=8", "rollout.engine=vllm"], ["rollout.tensor_parallel=4"]),
        ("Qwen3-30B-A3B", "sokoban", ["--gpus=8"], ["rollout.engine=vllm", "rollout.tensor_parallel=4"]),
        (
            "Qwen3-30B-A3B",
            "sokoban",
            ["--gpus=8", "rollout.drafts=4"],
            ["rollout.engine=vllm", "rollout.drafts=auto", "rollout.tensor_parallel=4"],
        ),
        (
            "Qwen3-30B-A3B",
            "sokoban-ppo",
            ["--gpus=32", "rollout.engine=vllm", "rollout.tensor_parallel=4"],
            ["parallel.shard_size=16"],
        ),
        (
            "8B",
            "sokoban-ppo",
            ["--gpus=16", "--gpu-memory=32", "rollout.max_active=8"],
            ["--gpus=32", "parallel.shard_size=32"],
        ),
    ],
)
def test_each_remedy_makes_the_run_fit(plan, model, preset, arguments, first):
    found = plan(model, *arguments, "--json", preset=preset)
    assert not found["fits"]
    assert found["remedies"][0]["change"] == first
    assert f"  {' '.join(first)}  (" in plan(model, *arguments, preset=preset)
    for remedy in found["remedies"]:
        changed = plan(model, *arguments, *remedy["change"], "--json", preset=preset)
        assert (changed["fits"], changed["peak_gib"]) == (True, remedy["peak_gib"])


@pytest.mark.slow
def test_plan_combines_tensor_parallelism_and_sharding_in_sizes_that_the_gpus_allow(plan):
    def changes(*arguments):
        found = plan("Qwen3-30B-A3B", "rollout.engine=vllm", *arguments, "--json", preset="sokoban-ppo")
        return [remedy["change"] for remedy in found["remedies"]]

    assert ["rollout.tensor_parallel=4", "parallel.shard_size=16"] in changes("--gpus=16")
    assert ["rollout.tensor_parallel=2", "parallel.shard_size=30"] in changes("--gpus=30")  # 4 would not divide them
    assert [estimate("0.5B").shape.splits_among(ranks) for ranks in (2, 4)] == [True, False]  # it has 14 heads


@pytest.mark.slow
def test_plan_says_when_the_cache_would_starve_and_what_would_feed_it(plan):
    arguments = ["Qwen3-8B", "--gpus=8", *AGENT, "rollout.gpu_memory=0.35"]
    found = plan(*arguments, "--json")
    cache = found["vllm_cache"]
    assert (found["fits"], found["remedies"], cache["starves"], cache["needed_tokens"]) == (True, [], True, 144_000)
    assert "would starve. It would not with any one of these:\n  rollout.gpu_memory=auto  (" in plan(*arguments)
    for remedy in cache["remedies"]:
        changed = plan(*arguments, *remedy["change"], "--json")
        assert changed["fits"]
        assert changed["vllm_cache"]["tokens"] >= changed["vllm_cache"]["needed_tokens"]
    assert "starve" not in (automatic := plan(*arguments[:-1]))
    assert "A validation's can reach 1,536,000, which would slow it." in automatic
    assert "max_context" not in str(cache["remedies"])  # none that is offered holds the prompt and a turn
    assert "vllm_cache" not in plan("3B", "--gpus=1", "--json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus=0"], "--gpus must be 1 or more"),
        (["--gpu-memory=nan"], "one GPU's memory in GB"),
        (["--gpu-memory=81559"], "one GPU's memory in GB"),
        (["--gpus=2", "model.device=cpu"], "would use no GPU"),
        (["--gpus=4", "parallel.shard_size=3"], "must divide the number of ranks"),
        (["train.token_budget=0"], "train.token_budget: it should be a whole number from 1 up, or auto, not 0."),
        (["rollout.gpu_memory=35"], "rollout.gpu_memory: it should be a share above 0 and below 1, or auto, not 35."),
        (["train.token_budget=true"], "or auto, not True"),
        (["train.fuse_layers=maybe"], "train.fuse_layers: it should be true, false or auto, not 'maybe'."),
    ],
)
def test_plan_refuses_nonsense(plan, arguments, message):
    assert message in plan("3B", *arguments, status=2)
