"""Fused kernels for RL on language models. Each has a Triton path and a tiled PyTorch path."""

from fastragen_kernels.head.divergence import HELD_LOGITS, Teacher
from fastragen_kernels.head.logits import logits_logprobs
from fastragen_kernels.head.logprobs import cross_scores, linear_logprobs
from fastragen_kernels.head.loss import linear_divergence, linear_loss
from fastragen_kernels.head.statistics import group_stats, mi_row_stats
from fastragen_kernels.tree.attention import tree_attention
from fastragen_kernels.tree.plan import TreePlan, merge_prefixes

__all__ = [
    "HELD_LOGITS",
    "Teacher",
    "TreePlan",
    "cross_scores",
    "group_stats",
    "linear_divergence",
    "linear_logprobs",
    "linear_loss",
    "logits_logprobs",
    "merge_prefixes",
    "mi_row_stats",
    "tree_attention",
]
