import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

COMPILED = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
LEAST_SHARED_MEMORY = 101376  # bytes for one block on sm86 and sm89, which run the sm80 code


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], env=COMPILED, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("capability", "shared_memory"), [(80, LEAST_SHARED_MEMORY), (90, 232448)])
def test_every_kernel_compiles(capability, shared_memory):
    binaries = json.loads(run_python("-m", "tests.kernels.compile_offline", str(capability)))
    kernels = {"summarize_kernel", "logit_grads_kernel", "cell_sums_kernel", "group_moments_kernel"}
    assert {binary["kernel"] for binary in binaries} == kernels
    for binary in binaries:
        assert binary["shared"] <= shared_memory, binary
        assert not binary["atomics"], binary
        assert binary["token_counts"] == [1, 37, 16384], f"a new token count recompiles: {binary}"
        assert binary["matrix_units"] == binary["dtype"].endswith("float16"), binary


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


def test_triton_on_a_cpu_is_refused():
    script = """
import pytest, torch, fastragen_kernels as kernels
with pytest.raises(ValueError) as caught:
    kernels.group_stats(torch.ones(2), torch.tensor([0, 0]), backend="triton")
print(caught.value)
"""
    assert "needs a GPU" in run_python("-c", script)
