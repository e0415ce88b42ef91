import json
import os
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT
from tests.support.tiers import tiered

COMPILED = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
SHARED_MEMORY = {"sm80": 166912, "sm89": 101376, "sm90": 232448, "sm100": 232448, "sm120": 101376, "gfx942": 65536}
MATMUL_KERNELS = {"summarize_kernel", "logit_grads_kernel"}
ATTENTION_KERNELS = {"attention_kernel", "query_gradients_kernel", "key_gradients_kernel"}
OTHER_KERNELS = {
    "kept_grads_kernel", "logits_statistics_kernel", "logits_gradients_kernel", "cell_sums_kernel",
    "group_moments_kernel", "row_stats_kernel", "decode_attention_kernel", "decode_recurrence_kernel",
    "merge_kernel", "merge_parts_kernel", "store_keys_kernel", "sample_kernel", "divergence_kernel",
    "divergence_gradients_kernel", "truncate_kernel",
}  # fmt: skip


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], env=COMPILED, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("chip", tiered(SHARED_MEMORY, slow=["sm90"]))
def test_every_launch_compiles_well(chip):
    binaries = json.loads(run_python("-m", "tests.kernels.compile_offline", chip))
    assert {binary["kernel"] for binary in binaries} == MATMUL_KERNELS | ATTENTION_KERNELS | OTHER_KERNELS
    for binary in binaries:
        assert binary["shared"] <= SHARED_MEMORY[chip], binary
        assert not binary["atomics"], binary
        assert set(binary["token_counts"]) == {1, 37, 4096}, f"a new token count recompiles: {binary}"
        if binary["kernel"] == "decode_attention_kernel":  # its narrow tiles have too few rows for Hopper's wgmma
            assert binary["matrix_units"] or binary["small_matrix_units"] or "float32" in binary["case"], binary
            assert chip != "sm90" or binary["pipelined"], binary
        elif binary["kernel"] in ATTENTION_KERNELS:
            assert binary["matrix_units"] or binary["small_matrix_units"], binary
            if chip == "sm90" and binary["case"].endswith(("bfloat16, heads of 64", "bfloat16, heads of 128")):
                assert binary["matrix_units"], binary
                assert binary["pipelined"], binary
        else:
            assert binary["matrix_units"] == (binary["kernel"] in MATMUL_KERNELS), binary
        if chip == "sm90":
            assert binary["spilled"] == 0, binary
        if binary["kernel"] in MATMUL_KERNELS and chip != "gfx942":
            assert binary["descriptors"] == (chip not in ("sm80", "sm89")), binary
            assert chip != "sm90" or binary["pipelined"], binary


@pytest.mark.slow
def test_the_kernels_need_only_torch():
    script = """
import sys
sys.modules["triton"] = None
import torch, fastragen_kernels as kernels
arguments = torch.ones(2, 3), torch.ones(4, 3), torch.tensor([0, 1])
print(kernels.linear_logprobs(*arguments)[0].exp().mean().item(), {"fastragen", "transformers"} & set(sys.modules))
try:
    kernels.linear_logprobs(*arguments, backend="triton")
except ValueError as error:
    print(error)
"""
    result, refusal = run_python("-c", script).splitlines()
    assert result == "0.25 set()"
    assert "needs the triton package" in refusal


@pytest.mark.slow
def test_triton_on_a_cpu_is_refused():
    script = """
import pytest, torch, fastragen_kernels as kernels
with pytest.raises(ValueError) as caught:
    kernels.group_stats(torch.ones(2), torch.tensor([0, 0]), backend="triton")
print(caught.value)
"""
    assert "needs a GPU" in run_python("-c", script)
