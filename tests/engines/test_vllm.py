"""The real vLLM, on a CPU. `make test-vllm` builds its environment and runs these."""

import math
import os
import re
import signal

import pytest
import torch

from fastragen.config.schema import EnvConfig
from tests.support.agents import assert_trained_on_what_it_sent
from tests.support.families import make_model
from tests.support.helpers import read_lines, require
from tests.support.jobs import PYTHON, results, run, running, torchrun
from tests.support.peers_rewards import assert_rewarded_as_by_the_peer, trl_env, verl_env
from tests.support.stale import broken_off
from tests.support.synthetic import byte_tokenizer, random_model, save_model
from tests.support.tiers import exhaustive_case, tiered
from tests.support.training import assert_really_trained
from tests.support.vision import save_vision_model
from tests.support.vllm_families import FAMILIES, PLAIN
from tests.support.vllm_on_cpu import OPTIONS, is_oldest

pytestmark = pytest.mark.vllm
MODULE = ["tests.support.vllm_worker"]
SYNC = ["collective_rpc ('reload_weights',)", "reset_prefix_cache "]
WHOLE_ANSWER = "</think><answer>up</answer>"
SHAPE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}


@pytest.fixture
def with_vllm(make_config, tmp_path):
    require("vllm", "test-vllm")

    def make(model_type="qwen2", tied=True, rollout=None, **changes):
        model = save_model(tmp_path / "model", random_model(model_type, tie_word_embeddings=tied, **SHAPE))
        return make_config(
            model={"name": model},
            env={"prompt_words": 70},  # longer than a block, so that the prefix cache is used
            rollout={"engine": "vllm", "vllm": OPTIONS, "temperature": 0.8} | (rollout or {}),
            **{"train": {"steps": 3}, "eval": {"every": 3, "top_p": 0.9}, "collapse": {"every": 2}} | changes,
        )

    return make


@pytest.mark.parametrize(
    ("layout", "ranks", "team", "tied"),
    [("one rank", 1, 1, True), exhaustive_case("two ranks", 2, 1, True), ("tensor parallel", 2, 2, False)],
)
def test_multi_turn_training(with_vllm, tmp_path, layout, ranks, team, tied):
    config = with_vllm(PLAIN[layout], tied, {"tensor_parallel": team})
    output = run(config, ranks=ranks, module=MODULE)
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert_really_trained(config, rows)
    assert all(row["train/updates"] and row["train/turns"] == 2 for row in rows[1:])
    assert "engine vllm" in output
    assert "Failed to load weights" not in output
    assert "warmup failed" not in output
    assert output.count(f"ranks on this node: {ranks if ranks > 1 else None}") == ranks
    wake = ["wake_up (['weights'],)", *SYNC, "wake_up (['kv_cache'],)"]
    # The first validation shares its wake with the first rollout. Two more rollouts and the last validation follow.
    expected = ["sleep 2", *wake, "reset_prefix_cache ", "sleep 2", *[*wake, "sleep 2"] * 3]
    expected.append("wake_up ")  # to be shut down
    for rank in range(ranks):
        assert re.findall(rf"vllm {rank}: (.*)", output) == expected


@pytest.mark.parametrize(("ranks", "team"), [exhaustive_case(1, 1), (2, 2)])
def test_replies_go_on_across_updates(with_vllm, tmp_path, ranks, team):
    """The check of the engine would find any token that was sampled from the keys of older weights."""
    rollout = {"staleness": 2, "tensor_parallel": team}
    config = with_vllm(
        PLAIN["tensor parallel"], False, rollout, train={"steps": 4, "lr": 1e-2}, algorithm={"correction": "masked"}
    )
    run(config, ranks=ranks, module=["tests.support.stale", *MODULE])
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert_really_trained(config, rows)
    assert broken_off(config) and max(row.get("train/corrected_tokens", 0) for row in rows) > 0


def test_staying_awake_with_a_cache_smaller_than_the_models_context(with_vllm, tmp_path):
    """A token's keys and values take 1 KiB, so the model's context of 2,048 would need twice this cache."""
    options = OPTIONS | {"kv_cache_memory_bytes": 1 << 20}
    rollout = {"vllm": options, "vllm_sleep": False, "max_turns": 12}
    config = with_vllm(rollout=rollout | {"prompts": 1}, eval={"every": 0}, train={"steps": 2})
    output = run(config, "env.prompt_words=500", module=MODULE)
    context = int(re.search(r"vLLM's cache holds (\d+) tokens, of the model's context of 2048", output)[1])
    assert 900 < context <= 1024
    episodes = read_lines(tmp_path / "run/rollouts/train_000002.jsonl")
    assert all(episode["out_of_context"] and context - 99 < len(episode["tokens"]) <= context for episode in episodes)
    assert re.findall(r"vllm 0: (.*)", output) == SYNC * 2
    assert_really_trained(config, read_lines(tmp_path / "run/metrics.jsonl"))


@pytest.mark.exhaustive
def test_the_main_job(with_vllm, tmp_path, data):
    """GSM8K's rows, the Triton kernels, fused layers, FSDP2 in bf16 on two ranks, and vLLM, all at once."""
    model, tokenizer = random_model(**SHAPE), byte_tokenizer()
    with torch.no_grad():  # it says digits, and so is sometimes right
        model.get_input_embeddings().weight[:, 0] = 20
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("0123456789")), 0] = 1
    config = with_vllm(
        rollout={"prompts": 16, "group_size": 4, "max_turns": 3, "max_tokens": 3, "think_budget": 2},
        train={"steps": 2, "kernels": "triton", "fuse_layers": True, "token_budget": 512, "lr": 1e-4},
        eval={"every": 2},
    ).model_copy(update={"env": EnvConfig(name="math", data=str(data / "gsm8k/train_1000.jsonl"))})
    output = run(
        config,
        f"model.name={save_model(tmp_path / 'digits', model)}",
        "model.dtype=bfloat16",
        launcher=torchrun(2),
        module=["tests.support.interpreter", "tests.support.vllm_on_cpu", "fastragen"],
        environment={"TRITON_INTERPRET": "1"},
    )
    assert "2 × cpu, bfloat16, FSDP2, engine vllm, kernels triton" in output
    assert "fused layers" in output
    (_, *rows), weights = results(config)
    for row in rows:
        assert row["train/success"] > 0
        assert 0 < row["rollout/groups_kept"] < 16
        assert row["train/grad_norm"] > 0
        assert row["rollout/logprob_gap"] < 0.05
        assert math.isfinite(row["collapse_trajectory_sample/mi_estimate"])
    assert len(rows) == 2
    assert all(
        not torch.equal(weights[name], weight) for name, weight in model.state_dict().items() if weight.ndim == 2
    )


@pytest.mark.parametrize("ranks", [exhaustive_case(1), 2])
def test_without_the_sync_the_run_stops_and_says_why(with_vllm, tmp_path, ranks):
    # One rank gets a new interpreter, which also runs vLLM's exit handlers.
    start = {"launcher": PYTHON, "module": ["tests.support.vllm_on_cpu", *MODULE]}
    if ranks > 1:
        start = {"ranks": ranks, "module": MODULE}
    output = run(
        with_vllm(eval={"every": 0}),
        **start,
        environment={"SKIP_SYNC_ON_RANK": str(ranks - 1)},
        status=1,
    )
    assert re.search(r"At step 2 the engine's log-probs differ.*the weight sync has failed", output)
    assert ranks > 1 or "Invalid process group" not in output
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000001"]


def test_greedy_episodes_equal_the_native_engines(with_vllm, tmp_path):
    """Replies end at a closing tag, at an end token and at the limit, in episodes that wait their turn."""
    model, tokenizer = random_model(**SHAPE), byte_tokenizer()
    tokenizer.add_tokens([WHOLE_ANSWER])
    with torch.no_grad():
        model.lm_head.weight[[tokenizer.eos_token_id, len(tokenizer) - 1]] *= 4  # so that they are often sampled
    model.save_pretrained(folder := tmp_path / "closing")
    tokenizer.save_pretrained(folder)
    played = {}
    for engine in ("vllm", "native"):
        rollout = {"engine": engine, "max_active": 3, "max_tokens": 9, "think_budget": None}
        config = with_vllm(
            rollout=rollout, eval={"every": 1, "temperature": 0}, train={"steps": 1}, output_dir=str(tmp_path / engine)
        )
        run(config, f"model.name={folder}", module=MODULE)
        played[engine] = [episode["tokens"] for episode in read_lines(tmp_path / engine / "rollouts/val_000000.jsonl")]
        replies = [
            turn["reply"] for e in read_lines(tmp_path / engine / "rollouts/train_000001.jsonl") for turn in e["turns"]
        ]
        closed = [reply for reply in replies if WHOLE_ANSWER in reply]
        assert 0 < len(closed) < len(replies)
        assert all(reply.index(WHOLE_ANSWER) == len(reply) - len(WHOLE_ANSWER) for reply in closed)
    assert played["vllm"] == played["native"]


@pytest.mark.exhaustive
def test_vllms_own_drafts_give_the_right_ends_logprobs_and_counts(with_vllm, tmp_path):
    model = random_model(tie_word_embeddings=False, **SHAPE)
    with torch.no_grad():  # after each of the tokens 50 to 55 it says the next, in a ring
        for place in range(6):
            model.get_input_embeddings().weight[50 + place, place] = 20
            model.lm_head.weight[50 + (place + 1) % 6, place] = 1.5
    drafts = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 1}}
    config = with_vllm(rollout={"max_active": 4, "vllm": OPTIONS | drafts})
    config = config.changed(model={"name": save_model(tmp_path / "counting", model)})
    worker = ["tests.support.vllm_drafts_worker"]
    assert "checked" in run(config, launcher=PYTHON, module=worker, environment={"TRITON_INTERPRET": "1"})


def test_the_gpus_runner_draws_from_sets_and_keeps_the_draws_of_a_reply_that_is_broken_off(with_vllm):
    config = with_vllm(rollout={"max_active": 4, "vllm": OPTIONS | {"max_num_batched_tokens": 32}})
    worker = ["tests.support.vllm_drafts_worker"]
    output = run(config, launcher=PYTHON, module=worker, environment={"TRITON_INTERPRET": "1"})
    assert "scheduled ahead: True" in output and "checked" in output


@pytest.mark.parametrize(("ranks", "staleness"), [exhaustive_case(1, 0), (2, 1)])
def test_a_schema_under_top_p(with_vllm, tmp_path, ranks, staleness):
    rollout = {"think_budget": None, "max_tokens": 60, "top_p": 0.9, "tensor_parallel": ranks, "staleness": staleness}
    config = with_vllm(PLAIN["tensor parallel"], False, rollout, train={"steps": 2}, eval={"every": 2})
    config = config.model_copy(update={"env": EnvConfig(name="agent", run="tests.support.forms:parsing")})
    assert "engine vllm" in run(config, ranks=ranks, module=["tests.support.stale", *MODULE] if staleness else MODULE)
    assert_really_trained(config, read_lines(tmp_path / "run/metrics.jsonl"))
    assert not any(episode["forfeit"] for episode in read_lines(tmp_path / "run/rollouts/train_000002.jsonl"))


@pytest.mark.exhaustive
def test_a_signal_and_a_resume_under_tensor_parallelism(with_vllm):
    config = with_vllm(rollout={"tensor_parallel": 2}, train={"steps": 6}, eval={"every": 0})
    with running(config, ranks=2, module=MODULE) as job:
        job.wait_until(lambda: "step 2/" in job.output)
        os.kill(job.workers()[0], signal.SIGTERM)
        assert "Add --resume" in job.expect(143)
    assert "Resuming from" in run(config, "--resume", "rollout.tensor_parallel=1", module=MODULE)
    rows, _ = results(config)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert_really_trained(config, rows)


@pytest.mark.parametrize("lora", [exhaustive_case({}), {"rank": 4, "export": "merged"}], ids=["all weights", "lora"])
def test_ppo_on_two_ranks_and_then_resumed_on_one(with_vllm, lora):
    settings = {
        "algorithm": {"name": "ppo", "kl_coef": 0.1},
        "lora": lora,
        "rollout": {"max_turns": 3, "context_turns": 2},
    }
    config = with_vllm(**settings, train={"steps": 4})
    run(config, "train.steps=2", ranks=2, module=MODULE)
    assert "Resuming from" in run(config, "--resume", module=MODULE)
    rows = results(config)[0][1:]
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert all(row["train/updates"] and row["critic/updates"] and row["rollout/logprob_gap"] < 1e-3 for row in rows)
    assert all(0 < row["tokens/rollout_computed"] < row["tokens/rollout_represented"] for row in rows)
    assert all(row["train/kl"] > 1e-2 for row in rows[1:])  # so an engine with the starting weights would have shown


@pytest.mark.exhaustive
def test_a_script_makes_several_runs(with_vllm, tmp_path):
    config = with_vllm(filter={"strategy": "none"}, train={"steps": 2})
    run(config, module=["tests.support.api_worker"])
    (found,) = read_lines(tmp_path / "run/rank_0.json")
    assert found["failure"] == [True, ["step_000001"]]
    assert found["reward"] == pytest.approx(found["rl"][-1]["val/reward"])
    assert all(row["rollout/logprob_gap"] < 1e-3 for row in found["rl"][1:])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("peer", "ranks"), [("verl", 1), ("trl", 2)])
def test_the_peers_data_and_rewards_in_the_chat_format(with_vllm, data, tmp_path, peer, ranks):
    config = with_vllm(rollout={"max_tokens": 16, "think_budget": None}, train={"steps": 1}, eval={"every": 0})
    config = config.model_copy(update={"env": EnvConfig(**verl_env(data) if peer == "verl" else trl_env(tmp_path))})
    assert "engine vllm" in run(config, ranks=ranks, module=MODULE)
    assert_really_trained(config, read_lines(tmp_path / "run/metrics.jsonl"))
    assert_rewarded_as_by_the_peer(config, peer)


@pytest.mark.parametrize("ranks", [1, exhaustive_case(2)])
def test_an_agent_that_trims_its_history(with_vllm, tmp_path, ranks):
    config = with_vllm(rollout={"max_turns": 5, "think_budget": None}, train={"steps": 2}, eval={"every": 0})
    config = config.model_copy(update={"env": EnvConfig(name="agent", run="tests.support.agents:trimming")})
    assert "engine vllm" in run(config, ranks=ranks, module=MODULE)
    assert_really_trained(config, read_lines(tmp_path / "run/metrics.jsonl"))
    assert_trained_on_what_it_sent(read_lines(tmp_path / "run/rollouts/train_000002.jsonl"), byte_tokenizer())


# vLLM's CPU back end takes heads and experts only in multiples of 32.
GEMMA4_SIZES = {"global_head_dim": 64}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = {"moe_intermediate_size": 64}  # for two ranks
CHANGES = {
    "gemma4": GEMMA4_SIZES | {"use_double_wide_mlp": True},
    "gemma4_text": GEMMA4_SIZES | GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "lfm2": {"hidden_size": 128, "block_dim": 128, "conv_dim": 128},  # only vLLM reads the last two
    "qwen3_5_moe": QWEN_EXPERTS,
    "qwen3_5_moe_text": QWEN_EXPERTS,
    "qwen3_5_text": {"tie_word_embeddings": True},
    "qwen3_moe": QWEN_EXPERTS,
    "qwen3_next": QWEN_EXPERTS,
}


# A tensor for each projection of each layer, however many experts that has. gpt-oss has two, and their biases.
STACKS = {
    "gemma4_text": 4 * 3, "gpt_oss": 2 * 4, "mixtral": 2 * 3, "qwen3_5_moe": 3 * 3, "qwen3_5_moe_text": 3 * 3,
    "qwen3_moe": 2 * 3, "qwen3_next": 3 * 3, "qwen3_vl_moe": 2 * 3,
}  # fmt: skip


@pytest.fixture
def with_family(make_config, tmp_path):
    require("vllm", "test-vllm")

    def make(family, rollout=None, **changes):
        model = make_model(family, **{"head_dim": 32, "intermediate_size": 64} | CHANGES.get(family, {}))
        for weight in model.state_dict().values():
            if weight.ndim == 1 or not weight.any():  # biases start as zeros, and so would look like vLLM's dummies
                weight += 0.2 * torch.randn_like(weight)
        if family == "nemotron_h":  # transformers 5.19 clamps time steps to this, and neither 5.25 nor vLLM does
            model.config.time_step_min = 1e-9
        sampling = {"prompts": 1, "max_tokens": 3, "think_budget": None}
        settings = {
            "model": {"name": save_model(tmp_path / "model", model)},
            "env": {"prompt_words": 70},
            "rollout": {"engine": "vllm", "vllm": OPTIONS} | sampling | (rollout or {}),
            "filter": {"strategy": "none"},
            "train": {"steps": 2, "lr": 1e-2},
        }
        return make_config(**settings | changes)

    return make


def train_in_sync(config, *arguments, ranks=1, experts=None, **environment):
    """Train with vLLM's weights discarded at each sleep, check the log-probs of every step, and return the metrics.

    Each sync must send so many tensors of `experts`. Up to 0.35 vLLM loads each twice, the first time to count it.
    """
    environment |= {"DISCARD_WEIGHTS": "1"} | ({"COUNT_EXPERTS": "1"} if experts else {})
    output = run(config, *arguments, ranks=ranks, module=MODULE, environment=environment)
    if experts:
        loads = experts * (2 if is_oldest() else 1)
        assert set(re.findall("experts: (.*)", output)) == {f"{experts} tensors, {loads} loads"}
    rows = read_lines(f"{config.output_dir}/metrics.jsonl")
    assert len(rows) >= 2
    assert all(row["train/grad_norm"] > 0 for row in rows)
    assert all(row["rollout/logprob_gap"] < 1e-4 for row in rows)
    assert all(row["tokens/rollout_computed"] < row["tokens/rollout_represented"] for row in rows)
    assert "Failed to load weights" not in output
    assert "were not loaded" not in output
    assert "Prefixes are not shared" not in output  # each version of vLLM brings its own of transformers
    return rows


@pytest.mark.parametrize("family", tiered(FAMILIES, quick=["gemma4", "qwen3_5_moe"]))
def test_a_family_stays_in_sync(with_family, family):
    """No folder has a processor's files, and a tower that vLLM had built would be reported as not loaded."""
    train_in_sync(with_family(family), experts=STACKS.get(family))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe"])
def test_experts_under_tensor_parallelism(with_family, family):
    train_in_sync(with_family(family, {"tensor_parallel": 2}), ranks=2, experts=STACKS[family])


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_experts_are_sent_one_by_one_to_a_model_that_takes_no_stacks(with_family, family):
    train_in_sync(with_family(family), experts=4 * STACKS[family], EXPERTS_ONE_BY_ONE="1")


@pytest.mark.exhaustive
def test_a_hybrid_with_lora_and_ppo_is_resumed_on_two_ranks(with_family):
    settings = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "lora": {"rank": 4}, "train": {"steps": 3, "lr": 1e-2}}
    config = with_family("qwen3_5", {"prompts": 2, "group_size": 2}, **settings)
    train_in_sync(config, "train.steps=2", ranks=2)
    rows = train_in_sync(config, "--resume", ranks=2)
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert all(row["critic/updates"] for row in rows)
    assert all(row["train/kl"] > 1e-2 for row in rows[1:])  # so an engine with the starting weights would have shown


@pytest.mark.exhaustive
def test_a_hybrids_stale_prefix_cache_stops_the_run(with_family):
    config = with_family("qwen3_5", {"vllm_sleep": False})
    output = run(config, module=MODULE, environment={"KEEP_PREFIX_CACHE": "1"}, status=1)
    assert "At step 2 the engine's log-probs differ" in output


@pytest.mark.parametrize(
    ("family", "ranks", "is_trained"),
    [
        ("qwen2_5_vl", 1, True),
        exhaustive_case("qwen3_vl", 2, False),
        exhaustive_case("qwen3_vl_moe", 1, False),
        exhaustive_case("qwen3_5", 1, False),
        exhaustive_case("idefics3", 1, False),
    ],
)
def test_images_of_several_sizes_over_turns(make_config, tmp_path, family, ranks, is_trained):
    """The prompts differ in their pixels alone, so a prefix cache that confused them would show in the log-probs."""
    require("vllm", "test-vllm")
    sizes = {"intermediate_size": 64} | (QWEN_EXPERTS if "moe" in family else {})
    rollout = {"prompts": 2, "group_size": 2, "max_tokens": 3, "think_budget": 1, "tensor_parallel": ranks}
    config = make_config(
        model={"name": save_vision_model(tmp_path / "model", family, **sizes)},
        env={"name": "tests.support.vision:Gallery", "seeds": 2},
        rollout={"engine": "vllm", "vllm": OPTIONS} | rollout,
        filter={"strategy": "none"},
        train={"steps": 2, "lr": 1e-2},
        vision={"train": is_trained},
    )
    first, second = train_in_sync(config, ranks=ranks, experts=STACKS.get(family))
    assert first["images/distinct"] >= 6
    assert is_trained or ranks > 1 or second["images/encoded"] <= second["images/distinct"] - 4


@pytest.mark.exhaustive
def test_screening_under_tensor_parallelism(with_vllm, tmp_path):
    config = with_vllm(rollout={"tensor_parallel": 2}, filter={"screen": True, "pilots": 2}, eval={"every": 0})
    run(config, ranks=2, module=MODULE)
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert_really_trained(config, rows)
    assert any(row["screen/episodes_avoided"] for row in rows)
