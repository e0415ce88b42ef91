"""The native engine: what its kernel reads, the host's time, the cache, drafts, and a step on a CPU."""

import json
import os
import random
import runpy
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.conftest import timed
from bench.host_time import VOCAB, engine_without_a_model
from bench.steps import MODEL
from fastragen.engines.native.drafts import SCARCE_ARITHMETIC, SPARE_ARITHMETIC, Drafter
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.native.sampling import Running
from fastragen.engines.protocol import Conversation
from fastragen.model.cpu_linear import frozen_product
from fastragen.model.hf.joint_projections import sibling_layers
from fastragen.model.hf.probe import decoder_for
from fastragen.rollout.source import PlainSource
from fastragen_kernels.decoding.plan import Tiling, plan_reads
from tests.support.decoding import batch_of, groups_behind, keys_requested, reads_in
from tests.support.generation import request
from tests.support.helpers import ROOT, read_lines

RELEASE = "1fbdb0a"
HEADS = {"Qwen2.5-3B": (8, 2), "Qwen3-8B": (4, 8)}  # query heads for each key head, and key heads


@pytest.mark.parametrize("model", HEADS)
def test_keys_requested_and_programs(model, note):
    batch, _ = batch_of(*groups_behind(8, 16, 16_000, 200))
    share = keys_requested(batch, Tiling(128, *HEADS[model])) / batch.lengths.sum()
    few = [batch_of(*groups_behind(groups, 4 // groups, 19_800, 200))[0] for groups in (4, 1)]
    programs = [len(reads_in(plan_reads(own, Tiling(16, *HEADS[model])))) * HEADS[model][1] for own in few]
    note(
        f"{model}, counted: 8 groups of 16 behind 16,000 tokens request {share:.3f}× a path each; 4 sequences of "
        f"20,000 give work to {programs[0]} programs, or {programs[1]} if they share a prompt"
    )
    assert share <= 0.12 and min(programs) >= 132


def test_the_hosts_time(note, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "fastragen", "kernels"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks release {RELEASE}, which is the peer")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)

    def measure(root, *arguments):
        environment = os.environ | {"PYTHONPATH": f"{root}:{root / 'kernels'}"}
        command = [sys.executable, ROOT / "bench/host_time.py", *arguments]
        return json.loads(subprocess.check_output(command, env=environment))

    for (context, leaving, now), (*_, before) in zip(measure(ROOT), measure(tmp_path, "released"), strict=True):
        case = f"{context:,} tokens" + ", one leaving in every second step" * leaving
        note(f"the host's step of 128 sequences, {case}: {now:.2f} ms, {now / before:.2f}× the release's {before:.2f}")


@pytest.mark.parametrize("wait", [30, 150])
def test_agents_that_wait_for_their_tools(wait, note):
    """16 agents of 20 calls behind 16,000 shared tokens. A tool takes `wait` steps on average."""
    rng = random.Random(0)
    system = rng.choices(range(VOCAB), k=16_000)
    histories = {key: system + rng.choices(range(VOCAB), k=50) for key in range(16)}
    conversations = {key: Conversation() for key in histories}
    due, calls, step = dict.fromkeys(histories, 0), Counter(), 0
    with ExitStack() as stack:
        engine, *_ = engine_without_a_model(stack)
        stack.enter_context(engine.awake())
        while calls.total() < 16 * 20:
            for key in [key for key, at in due.items() if at <= step]:
                del due[key]
                length = min(400, max(1, round(rng.lognormvariate(2.9, 1.0))))
                seed = rng.getrandbits(60)
                engine.submit(key, request(histories[key], seed, length, conversation=conversations[key]))
            step += 1
            for key, completion in engine.step():
                calls[key] += 1
                histories[key] = histories[key] + completion.tokens
                conversations[key].is_over = calls[key] == 20
                if calls[key] < 20:
                    histories[key] += rng.choices(range(VOCAB), k=370)
                    due[key] = step + round(wait * rng.expovariate(1))
    ratio = engine.tokens_computed / (len(system) + sum(len(tokens) - len(system) - 1 for tokens in histories.values()))
    note(f"agents whose tools take {wait} steps: {ratio:.3f}× their distinct tokens are computed")
    assert ratio <= 1.05


@pytest.mark.parametrize("drafts", [4, "auto"])
def test_drafts_on_real_replies(drafts, note, data):
    """Replay 8 groups at a time, as a step would play them, with a GPU's rule and no replies of an earlier step."""
    encode = AutoTokenizer.from_pretrained(MODEL).encode
    rows = read_lines(data / "math/replies.jsonl")
    totals = Counter()
    for start in range(0, len(rows), 8):
        drafter, lanes = Drafter(drafts, SPARE_ARITHMETIC), []
        for group, row in enumerate(rows[start : start + 8]):
            item = request(encode(row["question"]), max_tokens=10**6, conversation=Conversation(group))
            drafter.note_prompt(Running(0, item), 0)
            for reply in filter(None, map(encode, row["replies"])):
                lanes.append(SimpleNamespace(members=[Running(0, item, reply[:1])], reply=reply, length=0, longest=99))
        totals["plain steps"] += max(len(lane.reply) for lane in lanes) - 1
        while lanes := [lane for lane in lanes if lane.members[0].tokens != lane.reply]:
            drafter.reconsider(lanes)
            guesses = (drafter.is_drafting and drafter.draft(lanes)) or [[]] * len(lanes)
            totals["steps"] += 1
            for lane, guessed in zip(lanes, guesses, strict=True):
                tokens = lane.members[0].tokens
                totals.update({"verified": 1, "rows": 1 + len(guessed)})
                for guess in [*guessed, None]:
                    tokens.append(lane.reply[len(tokens)])
                    totals["tokens"] += 1
                    if tokens[-1] != guess or len(tokens) == len(lane.reply):
                        break
                if len(tokens) == len(lane.reply):
                    drafter.note_reply(lane.members)
    note(
        f"math replies, drafts={drafts}: {totals['tokens'] / totals['verified']:.2f} tokens a verifying step, "
        f"{totals['rows'] / totals['tokens']:.2f}× the rows, {totals['steps'] / totals['plain steps']:.2f}× the steps"
    )


@pytest.mark.slow
def test_drafts_in_the_calculator_example(note, tmp_path, monkeypatch):
    """Each of the example's training batches is played with every setting, on the same weights."""
    settings = {
        "0": (0, SCARCE_ARITHMETIC),
        "4": (4, SCARCE_ARITHMETIC),
        "auto, by a GPU's rule": ("auto", SPARE_ARITHMETIC),
        "auto": ("auto", SCARCE_ARITHMETIC),
    }
    totals, play = defaultdict(Counter), PlainSource.play

    def play_each_way(source, step, drawn):
        driver, played = source.collector.driver, {}
        replies = driver.engine._drafter.earlier_replies
        for name, arguments in settings.items():
            driver.engine._drafter.__init__(*arguments)
            driver.engine.recall(replies)
            played[name] = play(source, step, drawn)
            totals[name].update(driver.costs.take())
            pairs = zip(played[name].episodes, played["0"].episodes, strict=True)
            totals[name].update("equal" if ours.tokens == plain.tokens else "unequal" for ours, plain in pairs)
        return played["auto"]

    monkeypatch.chdir(ROOT)
    with patch.object(PlainSource, "play", play_each_way):
        runpy.run_path("examples/calculator/run.py")["main"](folder=tmp_path, **{"eval.episodes": 8})
    for name, own in totals.items():
        steps, seconds, tokens = (own[key] / totals["0"][key] for key in ("decoding_steps", "generation", "computed"))
        note(
            f"calculator, drafts={name}: {own['decoding_steps']:.0f} steps, {steps:.2f}×; {tokens:.2f}× the tokens; "
            f"{own['generation']:.0f} s, {seconds:.2f}×; {own['unequal']} episodes differ, {own['equal']} do not"
        )


def test_a_decoding_step_beside_its_matmuls(note):
    """16 replies of 256 tokens to two prompts of 38, without drafts. The two are timed in turn."""
    model, rng = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), random.Random(0)
    groups = list(sibling_layers(model))
    joined = {layer for layers in groups for layer in layers}
    groups += [[layer] for layer in model.modules() if type(layer) is torch.nn.Linear and layer not in joined]
    weights = [torch.cat([layer.weight.detach() for layer in layers]) for layers in groups]
    matmuls = [(frozen_product(weight, None), torch.randn(16, weight.shape[1])) for weight in weights]
    prompts = [rng.choices(range(100, 40_000), k=38) for _ in range(2)]
    engine, steps, bare = NativeEngine(decoder_for(model), 1024), [], []
    with engine.awake():
        for key in range(16):
            engine.submit(key, request(prompts[key % 2], key, 256, temperature=1.0))
        engine.step()
        for _ in range(255):
            steps.append(timed(engine.step)[0])
            bare.append(timed(lambda: [product(inputs) is None for product, inputs in matmuls])[0])
    step, matmul = 1000 * statistics.mean(steps), 1000 * statistics.mean(bare)
    note(f"SmolLM2-135M decodes 16 sequences in {step:.0f} ms, {step / matmul:.2f}× its bare matmuls' {matmul:.0f} ms")
