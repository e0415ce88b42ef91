"""Attention over a forest of sequences, forward and backward. Importing this needs Triton."""

from fastragen_kernels._triton.attention import (
    Keys,
    add_attention,
    add_key_gradients,
    add_query_gradients,
    merge_attention,
)
from fastragen_kernels._triton.attention_tiles import attention_tiles

__all__ = ["Keys", "add_attention", "add_key_gradients", "add_query_gradients", "attention_tiles", "merge_attention"]
