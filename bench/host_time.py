"""The native engine with no model, scheduled as under CUDA graphs, so that only the host's own work is left.

`python bench/host_time.py` prints the milliseconds of a step. With the code of release 1fbdb0a on the path, and
`released` as its argument, it times that release's engine.
"""

import json
import random
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch

SEQUENCES, GROUPS, VOCAB = 128, 8, 150_000
_DECODER = {
    "shares_prefixes": True,
    "has_states": False,
    "flash": None,
    "device": torch.device("cpu"),
    "engaged": lambda frozen: nullcontext(),
    "hidden_states": lambda inputs, *_: torch.zeros(len(inputs.ids), 1),
    "logits": lambda hidden: hidden,
}


def engine_without_a_model(stack, drafts="auto"):
    """Return an engine with a GPU's rule for drafts, whose tokens are random, and its `Request` and `Sampling`."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    from fastragen.engines.native import engine, graphs, passes
    from fastragen.engines.protocol import Request, Sampling

    def drawn(draws):
        return torch.from_numpy(draws[1:3].T * (VOCAB, 0))

    with torch.device("meta"):
        model = Qwen2ForCausalLM(Qwen2Config(num_hidden_layers=1, num_attention_heads=16, num_key_value_heads=2))
    stack.enter_context(patch.object(engine, "SCARCE_ARITHMETIC", engine.SPARE_ARITHMETIC))
    stack.enter_context(patch.object(passes, "draw_tokens", lambda _, draws, __: drawn(draws)))
    replay = lambda _, graph, *__: lambda: drawn(graph.draws.numpy())  # noqa: E731
    stack.enter_context(patch.object(graphs.DecodeGraphs, "_checked_capture", replay))
    decoder = SimpleNamespace(**_DECODER, model=model)
    return engine.NativeEngine(decoder, 4096, cuda_graphs=True, drafts=drafts), Request, Sampling


def _released_engine(stack):
    from fastragen.rollout.engines import Request, Sampling, native
    from fastragen.rollout.engines.native.graphs import DecodeGraphs

    stack.enter_context(patch.object(native, "sample", lambda _, uniforms, __: ((uniforms * VOCAB).long(), uniforms)))
    stack.enter_context(patch.object(DecodeGraphs, "_checked_capture", lambda _, step: (lambda: None, step())))
    return native.NativeEngine(SimpleNamespace(**_DECODER), 4096, cuda_graphs=True), Request, Sampling


def milliseconds_a_step(engine, Request, Sampling, context, leaving, steps=96):
    """The mean over a run of steps, in the best of three. With `leaving`, one sequence ends in every second step."""
    rng = random.Random(0)
    means = []
    for _ in range(3):
        prompts = [rng.choices(range(VOCAB), k=context) for _ in range(GROUPS)]
        with engine.awake():
            for key in range(SEQUENCES):
                length = 20 + 2 * key if leaving else 999
                item = Request(prompts[key % GROUPS], length, Sampling(), key, frozenset(), lambda _: False)
                engine.submit(key, item)
            for _ in range(20):
                engine.step()
            started = time.process_time()
            for _ in range(steps):
                engine.step()
            means.append(1000 * (time.process_time() - started) / steps)
    return min(means)


if __name__ == "__main__":
    from contextlib import ExitStack

    torch.set_num_threads(1)
    with ExitStack() as stack:
        made = _released_engine(stack) if sys.argv[1:] == ["released"] else engine_without_a_model(stack)
        cases = [(context, leaving) for leaving in (False, True) for context in (400, 64_000)]
        print(json.dumps([[*case, milliseconds_a_step(*made, *case)] for case in cases]))
