"""Compile every launch that the public functions make, for a GPU that is not there. Prints one JSON list.

This runs in a process of its own, since Triton is either interpreted or compiled for a whole process.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from fastragen_kernels._head import Head
from fastragen_kernels._triton import head, segments


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    backend, compiled = make_backend(target), {}

    def compile_instead(kernel, *arguments, grid, warmup, **keywords):
        """Specialize as the JIT does; without its alignment hints the compiler would not pipeline."""
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, signature, constants, hints = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
        binary = triton.compile(ASTSource(kernel, signature, constants, hints), target, options.__dict__)
        ptx = binary.asm["ptx"]
        report = {
            "kernel": kernel.__name__,
            "dtype": str(arguments[0].dtype),
            "shared": binary.metadata.shared,
            "matrix_units": "wgmma" in ptx if capability == 90 else "mma.sync" in ptx,
            "atomics": "atom." in ptx,
            "token_counts": [],
        }
        compiled.setdefault(binary.hash, report)["token_counts"].append(len(arguments[0]))

    JITFunction.run = compile_instead
    for dtype, width, extras in [
        (torch.bfloat16, 896, False),
        (torch.bfloat16, 100, True),
        (torch.float16, 3584, False),
        (torch.float32, 896, True),
    ]:
        weight = torch.empty(4096, width, dtype=dtype)
        options = Head(weight, weight[:, 0].contiguous() if extras else None, 0.7, 30.0 if extras else None)
        for tokens in (1, 37, 16384):
            hidden, labels = torch.empty(tokens, width, dtype=dtype), torch.empty(tokens, dtype=torch.long)
            head.summarize(hidden, labels, options, with_entropy=True)
            head.summarize(hidden, labels, options, with_entropy=False)
            head.logit_grads(hidden, labels, options, torch.empty(4, tokens))
    for tokens in (1, 37, 16384):
        segments.cell_sums(torch.empty(tokens), torch.arange(5))
        segments.group_moments(torch.empty(tokens, dtype=torch.float64), torch.arange(5))
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
