"""One decoding step, of attention over a KV cache or of a linear recurrence. Importing this needs Triton."""

from fastragen_kernels._triton.decode import decode_attention
from fastragen_kernels._triton.recurrence import decode_recurrence

__all__ = ["decode_attention", "decode_recurrence"]
