"""Compile every launch that the back end makes, for a GPU that is not there. Prints one JSON list.

This runs in a process of its own, since Triton is either interpreted or compiled for a whole process.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from fastragen_kernels.decoding.attention import decode_attention, store_keys
from fastragen_kernels.decoding.recurrence import decode_recurrence
from fastragen_kernels.decoding.sampling import sample_tokens, truncate
from fastragen_kernels.head.divergence import Held
from fastragen_kernels.head.linear import Head
from fastragen_kernels.head.triton_backend import divergence, logits, statistics, tiles
from fastragen_kernels.head.triton_backend import linear as head
from fastragen_kernels.tree import launchers

TOKEN_COUNTS = [1, 37, 4096]
HEADS = [  # dtype, width, whether there are a bias and a soft cap
    (torch.bfloat16, 896, False),
    (torch.bfloat16, 100, True),
    (torch.float16, 3584, False),
    (torch.float32, 896, False),
    (torch.float32, 100, True),
]
DECODING = [  # dtype, query heads, their size, window, soft cap, whether there are sinks
    (torch.bfloat16, 16, 128, None, None, False),
    (torch.bfloat16, 14, 64, None, None, False),
    (torch.bfloat16, 4, 256, 4096, 50.0, False),
    (torch.bfloat16, 8, 512, None, None, False),
    (torch.bfloat16, 16, 64, 128, None, True),
    (torch.float32, 14, 64, None, None, False),
]
DIVERGENCES = [  # the gradient's dtype, the teachers' kinds, whether there are labels, soft cap
    (torch.bfloat16, ["reverse"], False, None),
    (torch.bfloat16, ["forward"], True, 30.0),
    (torch.float32, ["jsd", "reverse"], True, None),
]
RECURRENCES = [(128, 128, True), (128, 64, False)]  # the sizes of keys and values, and whether it is the delta rule
ATTENTION = [  # dtype, query heads, their size, soft cap
    (torch.bfloat16, 16, 128, None),
    (torch.bfloat16, 14, 64, None),
    (torch.bfloat16, 4, 256, 50.0),
    (torch.bfloat16, 8, 512, None),
    (torch.float32, 14, 64, None),
    (torch.float32, 4, 128, None),
]


def describe(binary, target):
    if target.backend == "hip":
        code = binary.asm["amdgcn"]
        return dict.fromkeys(["matrix_units", "small_matrix_units"], "v_mfma" in code) | {"atomics": "_atomic_" in code}
    ptx, ir = binary.asm["ptx"], binary.asm["ttgir"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    buffers = [int(count) for count in re.findall(r"local_alloc.*memdesc<(\d+)x\d+x\d+x", ir)]
    return {
        "matrix_units": {90: "wgmma", 100: "tcgen05.mma"}.get(target.arch, "mma.sync") in ptx,
        "small_matrix_units": "mma.sync" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.global", ptx)),
        "descriptors": "cp.async.bulk.tensor" in ptx,
        "pipelined": "cp.async" in ptx and max(buffers, default=0) > 1,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def launch_attention(tokens, dtype, heads, size, softcap):
    query, key = (torch.empty(tokens, count, size, dtype=dtype) for count in (heads, 2))
    integers, sums = torch.empty(16, dtype=torch.int32), torch.empty(heads, tokens)
    inputs = query, launchers.Keys(key, key, integers), integers, 0.1, None if tokens == 1 else 4096, softcap
    launchers.add_attention(*inputs, query, sums, is_first=tokens == 1)
    launchers.merge_attention(query, sums, query, sums, tokens - 1)
    launchers.add_query_gradients(*inputs, query, sums, query, sums, query, is_first=tokens == 1)
    launchers.add_key_gradients(*inputs, sums, query, sums, torch.empty(2, *key.shape))


def launch_everything(report):
    for dtype, width, extras in HEADS:
        report["case"] = f"{dtype}, width {width}" + ", bias and soft cap" * extras
        weight = torch.empty(4099 if extras else 4096, width, dtype=dtype)
        options = Head(weight, weight[:, 0].contiguous() if extras else None, 0.7, 30.0 if extras else None)
        for tokens in TOKEN_COUNTS:
            report["tokens"] = tokens
            hidden, labels = torch.empty(tokens, width, dtype=dtype), torch.empty(tokens, dtype=torch.long)
            terms = torch.empty(5, tokens)
            head.summarize(hidden, labels, options, with_entropy=True)
            head.summarize(hidden, labels, options, with_entropy=False)
            head.logit_grads(hidden, labels, options, terms)
            list(head.summarize_and_keep(hidden, labels, options)[1](terms))
            if width == 896:
                masked = options._replace(allowed=torch.empty(tokens, 128, dtype=torch.int32))
                head.summarize(hidden, labels, masked, with_entropy=True)
                head.logit_grads(hidden, labels, masked, terms)
                head.summarize_and_keep(hidden, labels, masked)
            if not extras:
                held = torch.empty(1, tokens, 4096, dtype=dtype)
                logits.statistics(held, labels, 0.7, terms)
                logits.gradients(held, labels, terms, 0.7, held)
    for dtype, heads, size, window, softcap, has_sinks in DECODING:
        report["case"] = f"{dtype}, heads of {size}"
        for tokens in TOKEN_COUNTS:
            report["tokens"] = tokens
            query, cache = (torch.empty(tokens, count, size, dtype=dtype) for count in (heads, 2))
            places = torch.empty(3, 15, dtype=torch.long)  # its rows are aligned differently
            sinks = torch.empty(heads, dtype=dtype) if has_sinks else None
            store_keys(cache, cache, places[TOKEN_COUNTS.index(tokens)], cache, cache)
            tables = places[0].int(), places[TOKEN_COUNTS.index(tokens)], places[0].int()
            decode_attention(query, cache, cache, *tables, heads // 2, 2, 0.1, window, softcap, sinks)
    for vocab in (151936, 50257):
        report["case"] = f"a vocabulary of {vocab}"
        for tokens in TOKEN_COUNTS:
            report["tokens"] = tokens
            sample_tokens(torch.empty(2, vocab), torch.empty(5, tokens, dtype=torch.float64))
            truncate(torch.empty(tokens, vocab), torch.empty(3, tokens, dtype=torch.float64))
    for key_size, value_size, is_delta in RECURRENCES:
        report["case"] = f"states of {key_size} by {value_size}"
        for tokens in TOKEN_COUNTS:
            report["tokens"] = tokens
            key, value = (torch.empty(tokens, 4, size, dtype=torch.bfloat16) for size in (key_size, value_size))
            gates, places = torch.empty(tokens, 4), torch.empty(2, tokens, dtype=torch.long)
            states = torch.empty(2, 4, key_size, value_size)
            decode_recurrence(key, key, value, gates, gates.bfloat16() if is_delta else None, states, *places)
    for dtype, heads, size, softcap in ATTENTION:
        report["case"] = f"{dtype}, heads of {size}"
        for tokens in TOKEN_COUNTS:
            report["tokens"] = tokens
            launch_attention(tokens, dtype, heads, size, softcap)
    for dtype, kinds, has_labels, softcap in DIVERGENCES:
        report["case"] = f"{dtype}, {' and '.join(kinds)}"
        for tokens in TOKEN_COUNTS:
            report["tokens"] = tokens
            options = Head(torch.empty(0), None, 0.7, softcap)
            teachers = [Held(torch.empty(tokens, 4096), options, kind) for kind in kinds]
            labels = torch.zeros(tokens, dtype=torch.long) if has_labels else None
            _, write_gradients = divergence.compare(Held(torch.empty(tokens, 4160), options), teachers, labels)
            write_gradients(torch.empty(5 + len(kinds), tokens), torch.empty(tokens, 4160, dtype=dtype))
    report["case"] = "reductions"
    for tokens in TOKEN_COUNTS:
        report["tokens"] = tokens
        statistics.cell_sums(torch.empty(tokens), torch.arange(5))
        statistics.group_moments(torch.empty(tokens, dtype=torch.float64), torch.arange(5))
        for dtype in (torch.float32, torch.float64):
            statistics.row_stats(torch.empty(tokens, tokens, dtype=dtype), torch.arange(tokens), torch.arange(tokens))


def main(name):
    target = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[2:]), 32)
    backend, compiled, now = make_backend(target), {}, {}

    def compile_instead(kernel, *arguments, grid, warmup, **keywords):
        """Specialize as the JIT does; without its alignment hints the compiler would not pipeline."""
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, signature, constants, hints = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
        binary = triton.compile(ASTSource(kernel, signature, constants, hints), target, options.__dict__)
        if binary.hash not in compiled:
            facts = {"kernel": kernel.__name__, "case": now["case"], "shared": binary.metadata.shared}
            compiled[binary.hash] = facts | describe(binary, target) | {"token_counts": []}
        compiled[binary.hash]["token_counts"].append(now["tokens"])

    JITFunction.run = compile_instead
    chip = tiles.chip_named(0 if target.backend == "hip" else target.arch // 10)
    tiles.chip_of = lambda _: chip
    launch_everything(now)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(sys.argv[1])
