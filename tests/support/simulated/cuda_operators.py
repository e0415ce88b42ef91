"""What PyTorch's operators do only on CUDA, written for the CPU.

To add one, decorate a function that takes the operator's arguments and returns its results:

    @on_cuda(aten._scaled_dot_product_flash_attention.default)
    def _flash_attention(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):

It is called for the device's tensors alone, and sees them as plain CPU tensors. Its results must be new tensors.
Autograd uses PyTorch's own formula, so a backward operator is added in the same way.
"""

import torch

aten = torch.ops.aten
IMPLEMENTATIONS = {}


def on_cuda(*operators):
    def register(function):
        IMPLEMENTATIONS.update(dict.fromkeys(operators, function))
        return function

    return register


@on_cuda(aten.mm.dtype, aten.mm.dtype_out, aten.bmm.dtype, aten.bmm.dtype_out)
def _wide_product(left, right, out_dtype, **keywords):
    _check_same_dtype(left, right)
    return torch.matmul(left.to(out_dtype), right.to(out_dtype), **keywords)


@on_cuda(aten.addmm.dtype, aten.addmm.dtype_out)
def _wide_addmm(total, left, right, out_dtype, **keywords):
    _check_same_dtype(left, right)
    return torch.addmm(total.to(out_dtype), left.to(out_dtype), right.to(out_dtype), **keywords)


@on_cuda(aten.histc.default)
def _histc_of_any_dtype(values, *arguments, **keywords):
    return torch.histc(values.double(), *arguments, **keywords).to(values.dtype)


def _check_same_dtype(left, right):
    if left.dtype != right.dtype:
        raise RuntimeError(f"input dtypes must be the same, but got {left.dtype} and {right.dtype}")
