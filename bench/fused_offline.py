"""Inductor's Triton kernels for one layer of Qwen2.5-3B, without a GPU.

With no arguments this writes them, and prints their files. Given those files, it compiles them for an H100. That takes
two processes, since Triton is either interpreted or compiled for a whole process.
"""

import json
import os
import runpy
import sys
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "0" if sys.argv[1:] else "1"

import triton
from torch._dynamo.utils import counters
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def write():
    from bench.counts import weightless_trainer
    from fastragen_kernels.tree.forest import Target
    from tests.support.synthetic import QWEN25_3B, TINY

    files, launch = set(), CachingAutotuner.run

    def recorded(kernel, *arguments, **keywords):
        files.add(kernel.filename)
        return launch(kernel, *arguments, **keywords)

    shape = TINY | QWEN25_3B | {"num_hidden_layers": 1}
    with weightless_trainer(shape, []) as (_, trainer), patch.object(CachingAutotuner, "run", recorded):
        for tokens in (4096, 2, 16, 128, 2048, 11008, 32768):
            targets = [Target([7] * (tokens + 1), range(1, tokens + 1))]
            for _, hidden in trainer.parts.policy.sweep(targets, lambda inputs: inputs.hidden):
                hidden.sum().backward()
    print(json.dumps({"graphs": counters["stats"]["unique_graphs"], "kernels": len(files), "files": sorted(files)}))


def compile_for_an_h100(file):
    with patch.object(triton_helpers, "set_driver_to_cpu", lambda: None):
        (kernel,) = (value for value in runpy.run_path(file).values() if isinstance(value, CachingAutotuner))
    launch = kernel.configs[0]
    source = ASTSource(kernel.fn, kernel.triton_meta["signature"], kernel.triton_meta["constants"] | launch.kwargs)
    binary = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": launch.num_warps})
    assert binary.asm["cubin"]
    print(f"{kernel.fn.__name__} compiled for sm90")


if __name__ == "__main__":
    if not sys.argv[1:]:
        write()
    for file in sys.argv[1:]:
        compile_for_an_h100(file)
