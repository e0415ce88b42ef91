"""What PyTorch's operators do only on CUDA, written for the CPU.

To add one, put `on_cuda` on a function that takes the operator's arguments and returns its results, as new tensors.
It is called for the device's tensors alone, and sees them as plain CPU tensors.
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


@on_cuda(aten._scaled_dot_product_flash_attention.default)
def _flash_attention(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    _check_flash_inputs(dropout_p, is_causal, query, key, value)
    output, normalizers = aten._scaled_dot_product_flash_attention_for_cpu(
        query.float(), key.float(), value.float(), 0.0, is_causal, scale=scale
    )
    seed, offset = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    lengths = None, None, query.shape[2], key.shape[2]
    return output.to(query.dtype), normalizers.contiguous(), *lengths, seed, offset, query.new_empty(0)


@on_cuda(aten._scaled_dot_product_flash_attention_backward.default)
def _flash_attention_backward(upstream, query, key, value, output, normalizers, *others, scale=None):
    *_, dropout_p, is_causal, _, _ = others
    _check_flash_inputs(dropout_p, is_causal, query, key, value, output, upstream)
    wide = (tensor.float() for tensor in (upstream, query, key, value, output))
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *wide, normalizers, 0.0, is_causal, scale=scale
    )
    return tuple(gradient.to(query.dtype) for gradient in gradients)


def _check_flash_inputs(dropout_p, is_causal, query, key, *others):
    if {tensor.dtype for tensor in (query, key, *others)} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if query.shape[3] % 8 or query.shape[3] > 256:
        raise RuntimeError("FlashAttention takes heads whose size is a multiple of 8, and at most 256")
    if dropout_p or (is_causal and query.shape[2] != key.shape[2]):  # a CPU puts the diagonal elsewhere
        raise NotImplementedError("Dropout, and a causal mask that is not square, are not simulated")


def _check_same_dtype(left, right):
    if left.dtype != right.dtype:
        raise RuntimeError(f"input dtypes must be the same, but got {left.dtype} and {right.dtype}")
