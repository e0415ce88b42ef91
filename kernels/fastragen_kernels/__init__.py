"""Fused kernels for RL on language models. Each has a Triton path and a tiled PyTorch path."""

from fastragen_kernels._groups import group_stats
from fastragen_kernels._logprobs import cross_scores, linear_logprobs

__all__ = ["cross_scores", "group_stats", "linear_logprobs"]
