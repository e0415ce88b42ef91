"""What a step asks of a GPU, counted from the product's own code at Qwen2.5-3B's shape. These are not times.

    python -m bench.counts [key.path=value ...]

It prints one JSON object. The settings are those that the `sokoban` preset gets on one H100, and then the overrides.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import json
import random
import sys
import tempfile
from collections import Counter as Totals
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoConfig

from bench.inductor import writing_triton
from bench.paper import WORKLOAD, paper_trainer, reply_length
from fastragen.engines.native.graphs import DecodeGraphs
from fastragen.engines.native.passes import Passes
from fastragen.engines.protocol import Request, Sampling
from fastragen.episode import Episode, Turn
from fastragen.model.hf import fusion
from fastragen.model.hf.architecture import empty_model
from fastragen.startup.choices import choose, describe_settings
from fastragen.startup.machine import Machine
from fastragen.startup.preflight import preflight
from fastragen_kernels.decoding import sampling
from tests.support.counting import Counter, outside_modes
from tests.support.synthetic import QWEN25_3B, TINY, byte_tokenizer, random_model, save_model

H100_MEMORY = 79 * 2**30
AS_ON_A_GPU = ["model.dtype=bfloat16", "train.kernels=triton", "rollout.engine=native", "rollout.drafts=0"]


@contextmanager
def weightless_trainer(shape, overrides, model_type="qwen2"):
    """A counter, and a trainer whose weights are allocated but hold nothing."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        AutoConfig.for_model(model_type, **shape).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        stack.enter_context(patch("fastragen.model.io.loading.open_weights", _no_files))
        stack.enter_context(patch("fastragen.model.sharding._fill", lambda *_: None))
        stack.enter_context(patch("fastragen.trainer.check_device", lambda *_: ""))
        stack.enter_context(patch("fastragen.trainer.fingerprint_of_start", lambda *_, **__: None))
        stack.enter_context(patch("fastragen.trainer.trial_pass", lambda *_: None))
        stack.enter_context(patch("fastragen.trainer.fit_to_memory", _fit_to_an_h100))
        stack.enter_context(_counting_compiled_kernels())
        stack.enter_context(_under_graphs())
        counter = stack.enter_context(Counter())
        trainer = paper_trainer(folder, f"{folder}/run", [*AS_ON_A_GPU, *overrides])
        stack.callback(trainer.world.disconnect)
        yield counter, trainer


def _under_graphs():
    return patch("fastragen.trainer.preflight", lambda *given: replace(preflight(*given), cuda_graphs=True))


def _no_files(_, config):
    return SimpleNamespace(shapes=dict(empty_model(config).named_parameters()))


def _fit_to_an_h100(config, plan, _):
    machine = Machine(True, 1, 1, H100_MEMORY, H100_MEMORY, plan.dtype, plan.engine, plan.kernels)
    return choose(config, plan.shape, machine)


@contextmanager
def _counting_compiled_kernels():
    """Compile as for a GPU. The counter then sees Inductor's launches as it sees any other Triton kernel's."""

    def compile_unchecked(_, function, inputs, row_count):
        def run(*tensors):
            with outside_modes():  # torch.compile would not run under the counter's
                for tensor in tensors[:row_count]:
                    torch._dynamo.mark_dynamic(tensor, 0)
                return graph(*tensors)

        graph = fusion.compile_function(function)
        return run

    with writing_triton(), patch.object(fusion, "_compile_and_check", compile_unchecked):
        yield


def mini_batch(episodes=24):
    """Half of the three groups that the filter keeps, which is what one optimizer step takes."""
    rng, made = random.Random(0), []
    prompts = [rng.choices(range(300), k=WORKLOAD.prompt_words + 40) for _ in range(WORKLOAD.kept)]
    for number in range(episodes):
        episode = Episode(number // WORKLOAD.group_size, 0, list(prompts[number // WORKLOAD.group_size]))
        for _ in range(WORKLOAD.turns):
            length = reply_length(WORKLOAD.new_tokens, rng.random())
            episode.append_sampled(rng.choices(range(300), k=length), [-6.0] * length)
            episode.tokens += rng.choices(range(300), k=WORKLOAD.turn_words + 20)
        episode.turns.append(Turn(0, 0, 0, "", "", rewards=[rng.random()]))
        made.append(episode)
    return made


def update_pass(counter, trainer):
    """The mean over the forward and backward passes of one mini-batch, without the optimizer's step."""
    learner, policy, passes = trainer.learner, trainer.parts.policy, []
    embeddings = policy.decoder.model.get_input_embeddings()
    learner.accumulate_gradients(learner.prepare(mini_batch(2)))  # the first pass also sets things up
    learner.optimizer.zero_grad()
    batch = learner.prepare(mini_batch())
    with (
        embeddings.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel())),
        counter.counting() as tally,
    ):
        learner.accumulate_gradients(batch)
    learner.optimizer.zero_grad()
    return {"passes": len(passes), "tokens": sum(passes)} | _figures(tally, len(passes))


def decoding_step(counter, trainer):
    """One token for each of 128 sequences, from the forward pass to the sampled ids on the host."""
    engine, rng = trainer.parts.engine, random.Random(0)
    prompts = [rng.choices(range(300), k=WORKLOAD.prompt_words + 40) for _ in range(WORKLOAD.prompts)]
    sample_tokens = sampling.sample_tokens

    def zeros_for_tokens(logits, draws):
        drawn = sample_tokens(logits, draws)  # which is counted, and not run
        with outside_modes():
            return drawn.zero_()

    def uncaptured(graphs, graph, _):
        """A replay launches what the captured step did."""
        return lambda: graphs._step(graph, graphs._lanes.on_device())[1]

    with (
        patch.object(DecodeGraphs, "_checked_capture", uncaptured),
        patch.object(sampling, "sample_tokens", zeros_for_tokens),
        engine.awake(),
    ):
        for key in range(WORKLOAD.prompts * WORKLOAD.group_size):
            request = Request(prompts[key % len(prompts)], 10, Sampling(), key, frozenset(), lambda _: False)
            type(engine).submit(engine, key, request)
        engine.step()
        engine.step()
        with counter.counting() as tally:
            engine.step()
    return _figures(tally)


def _figures(tally, repeats=1):
    return {
        "launches": round(tally.launches / repeats),
        "GB moved": round(tally.bytes / repeats / 1e9, 3),
        "host syncs": round(tally.syncs / repeats, 1),
        "peak GiB": round(tally.peak / 2**30, 2),
    }


def rollout(token_budget):
    """How the native engine schedules a step's episodes. That does not depend on the model, so none is run."""
    totals = Totals()
    with (
        tempfile.TemporaryDirectory() as folder,
        _under_graphs(),
        patch("fastragen.trainer.check_device", lambda *_: ""),
    ):
        model = save_model(folder, random_model(max_position_embeddings=32768))
        overrides = "rollout.engine=native", "rollout.drafts=0", f"train.token_budget={token_budget}"
        trainer = paper_trainer(model, f"{folder}/run", overrides)
    engine = trainer.parts.engine
    step, prefill = engine.step, Passes._prefill

    def counted_step():
        totals["steps"] += 1
        return step()

    def counted_prefill(passes, decoding, chunk, unwritten):
        totals["passes outside a graph"] += 1
        totals["sequence-steps decoded outside a graph"] += 0 if decoding is None else len(decoding.slots)
        return prefill(passes, decoding, chunk, unwritten)

    def random_tokens(_, draws):
        return torch.stack([(3 + 256 * draws[1]).floor(), -draws[1]], 1)

    def capture(_, graph, __):
        totals["captures"] += 1
        return lambda: random_tokens(None, graph.draws)

    engine.step = counted_step
    engine.decoder.hidden_states = lambda inputs, *_: torch.zeros(len(inputs.ids), TINY["hidden_size"])
    with (
        patch.object(DecodeGraphs, "_checked_capture", capture),
        patch.object(Passes, "_prefill", counted_prefill),
        patch.object(sampling, "sample_tokens", random_tokens),
    ):
        for number in (1, 2):  # the first also grows the cache
            totals.clear()
            episodes = trainer.stepper.source.play(number, 0).episodes
    return dict(totals) | {"sequence-steps": sum(len(episode.sampled) for episode in episodes)}


def count(overrides):
    with weightless_trainer(TINY | QWEN25_3B, overrides) as (counter, trainer):
        counts = {"update pass": update_pass(counter, trainer), "decoding step": decoding_step(counter, trainer)}
    update = trainer.estimate.phases["update"]
    counts["update pass"]["estimated GiB"] = round((sum(update.values()) - update["runtime"]) / 2**30, 2)
    counts["rollout"] = rollout(trainer.estimate.settings.token_budget)
    return {"overrides": overrides, "settings": describe_settings(trainer.estimate), **counts}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        counted = count(sys.argv[1:])
    print(json.dumps(counted, indent=1))
