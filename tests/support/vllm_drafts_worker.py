"""Sample from vLLM on the model runner that it takes on a GPU, with its own drafts, across a sleep or from sets."""

import os
import sys
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

from fastragen.config.loading import load_config
from fastragen.distributed.world import World
from fastragen.engines.vllm.engine import VllmEngine
from fastragen.engines.vllm.weights import weights_for_vllm
from tests.support import vllm_on_cpu
from tests.support.generation import assert_logprobs_are_the_models, generate, request
from tests.support.restricted import assert_drawn_from_its_sets, mixed_requests

CPU = torch.device("cpu")


def accept_masks_of_numbers():
    """Triton's interpreter turns `flag & flags` into numbers, and then refuses them as the mask of a load."""
    from triton.runtime.interpreter import InterpreterBuilder

    def load(builder, pointers, mask, *rest, original=InterpreterBuilder.create_masked_load):
        mask.data = mask.data.astype(bool)
        return original(builder, pointers, mask, *rest)

    InterpreterBuilder.create_masked_load = load


def schedule_ahead():
    """Launch a step before the last one's tokens are read, as vLLM does on a GPU."""
    from vllm.platforms.cpu import CpuPlatform

    def update(config, original=CpuPlatform.check_and_update_config):
        original(config)
        config.scheduler_config.async_scheduling = config.speculative_config is None

    CpuPlatform.check_and_update_config = staticmethod(update)


def watch_passes(engine):
    """Return a list that gets the number of tokens in each pass through vLLM's model."""
    sizes = []

    def note(_model, _arguments, inputs):
        sizes.append(len(inputs["positions"]))

    engine.llm.llm_engine.apply_model(lambda model: model.register_forward_pre_hook(note, with_kwargs=True))
    return sizes


def check(config):
    model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    engine = VllmEngine(
        config,
        World(),
        CPU,
        torch.float32,
        128,
        lambda stacked: weights_for_vllm(model, CPU, torch.float32, stacked),
        0.1,
    )
    if not config.rollout.vllm.get("speculative_config"):
        check_restriction(engine, model)
        return check_going_on(engine)
    passes = watch_passes(engine)
    # The model counts 50, 51, ..., 55, 50 and so on, as its prompt does.
    prompt = [*range(50, 56), *range(50, 56), 50]
    stopping = [
        request(prompt, temperature=0, ends=[53]),
        request(prompt, temperature=0, is_complete=lambda tokens: tokens[-1] == 54),
        request(prompt, temperature=0, max_tokens=3),
    ]
    with engine.awake():
        completions = generate(engine, stopping)
    assert [(own.tokens, own.reason) for own in completions] == [
        ([51, 52, 53], "end_token"),
        ([51, 52, 53, 54], "complete"),
        ([51, 52, 53], "length"),
    ]
    assert len(passes) == 2  # so each of them ended among accepted drafts

    with torch.no_grad():
        model.lm_head.weight *= 0.3  # it now often miscounts, which an engine with the old weights would not
    sampled = [request(prompt, seed) for seed in range(3)]
    with engine.awake():
        completions = generate(engine, sampled)
    assert_logprobs_are_the_models(model, sampled, completions)
    assert any(own.tokens[1:] != [50 + (token - 49) % 6 for token in own.tokens[:-1]] for own in completions)
    assert engine.tokens_computed == sum(passes)


def check_restriction(engine, model):
    requests = mixed_requests(max_tokens=7)
    with engine.awake():
        completions = generate(engine, requests)
    for item, completion in zip(requests, completions, strict=True):
        assert_drawn_from_its_sets(model, item, completion)
    print(f"scheduled ahead: {engine.llm.llm_engine.vllm_config.scheduler_config.async_scheduling}")


def check_going_on(engine):
    """This runner's noise goes by a token's position, so a reply that is broken off goes on as it would have."""
    requests = [request([7, 8, 9], seed, temperature=1.5) for seed in range(3)]
    with engine.awake():
        expected = [own.tokens for own in generate(engine, requests)]
    with engine.awake():
        for key, item in enumerate(requests):
            engine.submit(key, item)
        for _ in range(3):
            engine.step()
        begun = engine.unfinished()
    assert all(0 < len(own.tokens) < 8 for own in begun.values())
    with engine.awake():
        completions = generate(engine, [replace(item, begun=begun[key]) for key, item in enumerate(requests)])
    assert [own.tokens for own in completions] == expected


if __name__ == "__main__":
    os.environ.update(WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    vllm_on_cpu.install(gpu_runner=True)
    accept_masks_of_numbers()
    schedule_ahead()
    torch.compiler.set_stance("force_eager")
    check(load_config(sys.argv[2]))
    print("checked")
