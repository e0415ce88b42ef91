"""FlashAttention's interface on PyTorch's CPU kernels, which also notes each call."""

import torch


class CpuFlash:
    name = "a CPU's flash attention"

    def __init__(self, shortest_side):
        self.shortest_side = shortest_side
        self.pairs = 0  # in forward passes

    def forward(self, query, key, value, scale, is_causal):
        queries, keys = query.shape[1], key.shape[1]
        assert min(queries, keys) >= self.shortest_side
        assert queries == keys or not is_causal
        self.pairs += keys * (keys + 1) // 2 if is_causal else queries * keys
        output, normalizers = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_by_head, (query, key, value)), 0.0, is_causal, scale=scale
        )
        return output.transpose(1, 2).to(query.dtype), normalizers

    def backward(self, inputs, output, normalizers, upstream, scale, is_causal):
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_by_head, (upstream, *inputs, output)), normalizers, 0.0, is_causal, scale=scale
        )
        return tuple(gradient.transpose(1, 2).to(output.dtype) for gradient in gradients)


def _by_head(tensor):
    return tensor.transpose(1, 2).float()
