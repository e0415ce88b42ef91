"""The real flash-attn-4, which compiles its kernels for a GPU that is not there when its tensors are fake."""

import os
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT
from tests.support.tiers import tiered

SCRIPT = """
import os, site, sys
site.addsitedir(os.environ["FASTRAGEN_TEST_FLASH"])
import flash_attn.cute.interface, torch
from torch._subclasses import FakeTensorMode
from fastragen_kernels.tree.flash import PackageFlash

size, flash = int(sys.argv[1]), PackageFlash()
with FakeTensorMode():
    for keys, is_causal in ((1031, True), (5000, False)):
        query, key, value = (
            torch.empty(1, tokens, heads, size, dtype=torch.bfloat16, device="cuda")
            for tokens, heads in ((1031, 16), (keys, 2), (keys, 2))
        )
        output, normalizers = flash.forward(query, key, value, 0.1, is_causal)
        assert (output.shape, normalizers.shape, normalizers.dtype) == (query.shape, (1, 16, 1031), torch.float32)
        gradients = flash.backward([query, key, value], output, normalizers, output, 0.1, is_causal)
        assert [gradient.shape for gradient in gradients] == [query.shape, key.shape, value.shape]
"""


@pytest.mark.flash
@pytest.mark.parametrize("size", tiered([64, 128, 256], quick=[128]))
def test_its_kernels_compile_as_they_are_called(size):
    """For an H100. Blackwell's kernels cannot be compiled without a driver."""
    target = {"CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_ARCH": "sm_90a", "FLASH_ATTENTION_NUM_SMS": "132"}
    command = [sys.executable, "-c", SCRIPT, str(size)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | target, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
