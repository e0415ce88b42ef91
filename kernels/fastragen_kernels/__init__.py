"""Fused kernels for RL on language models. Each has a Triton path and a tiled PyTorch path."""

from fastragen_kernels._groups import group_stats
from fastragen_kernels._logits import logits_logprobs
from fastragen_kernels._logprobs import cross_scores, linear_logprobs
from fastragen_kernels._loss import linear_loss
from fastragen_kernels._rows import mi_row_stats

__all__ = ["cross_scores", "group_stats", "linear_logprobs", "linear_loss", "logits_logprobs", "mi_row_stats"]
