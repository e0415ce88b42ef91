"""`fastragen train` with vLLM's calls written to the log, and optionally one part of the sync broken."""

import os
import sys

import torch
from vllm import LLM
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from fastragen.cli.program import main
from fastragen.engines.vllm import engine as vllm


def discard_weights(model):
    """Do what sleeping does on a GPU and not on a CPU, so that a parameter that no sync restores shows."""
    for parameter in (*model.parameters(), *getattr(model, "deepstack_input_embeds", ())):
        parameter.data.fill_(torch.nan)


def counting_experts(reload):
    """Make a sync print the experts' tensors that it sends, and how often vLLM's loader for experts runs."""

    def method(self, name, kwargs):
        counts = {"tensors": 0, "loads": 0}

        def weights():
            for key, tensor in kwargs["weights_iterator"]:
                counts["tensors"] += ".experts." in key
                yield key, tensor

        def profile(frame, event, _):
            code = frame.f_code
            if event == "call" and code.co_name == "weight_loader" != frame.f_back.f_code.co_name:
                counts["loads"] += isinstance(frame.f_locals[code.co_varnames[0]], RoutedExperts)

        sys.setprofile(profile)  # a wrapper would not be the loader that the engine looks for
        try:
            return reload(self, name, kwargs={"weights_iterator": weights()})
        finally:
            sys.setprofile(None)
            print("experts: {tensors} tensors, {loads} loads\n".format(**counts), end="", flush=True)

    return method


def watch(name):
    original, count = getattr(LLM, name), 0

    def method(self, *arguments, **options):
        nonlocal count
        count += 1
        print(f"vllm {os.environ['RANK']}: {name} {arguments or options.get('level', '')}\n", end="", flush=True)
        if name == "collective_rpc" and count > 1 and os.environ.get("SKIP_SYNC_ON_RANK") == os.environ["RANK"]:
            return list(options["kwargs"]["weights_iterator"])
        if name == "reset_prefix_cache" and "KEEP_PREFIX_CACHE" in os.environ:
            return True
        if name == "sleep" and "DISCARD_WEIGHTS" in os.environ:
            self.llm_engine.apply_model(discard_weights)
        return original(self, *arguments, **options)

    setattr(LLM, name, method)


if "COUNT_EXPERTS" in os.environ:
    LLM.collective_rpc = counting_experts(LLM.collective_rpc)
if "EXPERTS_ONE_BY_ONE" in os.environ:
    vllm.takes_stacks = lambda _: False
for name in ("sleep", "wake_up", "collective_rpc", "reset_prefix_cache"):
    watch(name)
torch.compiler.set_stance("force_eager")  # or vLLM would take seconds in every job to compile its sampler
status = main()
print(f"ranks on this node: {os.environ.get('LOCAL_WORLD_SIZE')}\n", end="", flush=True)  # vLLM overwrites it
sys.exit(status)
