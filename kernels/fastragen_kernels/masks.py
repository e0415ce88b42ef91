"""Sets of tokens as bit masks, as llguidance and xgrammar have them: token t is bit t % 32 of int32 word t // 32."""

import math
from functools import cache

import torch
from torch import Tensor

from fastragen_kernels.arguments import check_tensors

WORD = 32  # bits


def words_for(vocab: int) -> int:
    return -(-vocab // WORD)


def checked_masks(allowed: Tensor, labels: Tensor, vocab: int) -> Tensor:
    """Return the masks as [N, words]."""
    check_tensors(labels=labels, allowed=allowed)
    if allowed.dtype != torch.int32:
        raise TypeError(f"allowed must be an int32 bit mask, not {allowed.dtype}")
    if allowed.shape != (*labels.shape, words_for(vocab)):
        raise ValueError(
            f"allowed has shape {tuple(allowed.shape)}, but labels {tuple(labels.shape)} and a vocabulary of {vocab} "
            f"need {(*labels.shape, words_for(vocab))}"
        )
    return allowed.reshape(labels.numel(), words_for(vocab)).contiguous()


def ban_others(logits: Tensor, allowed: Tensor | None) -> Tensor:
    """Set the logits [N, V] of the tokens that are not allowed to −inf, in place. NaN stays."""
    if allowed is None:
        return logits
    penalties = _penalties(logits.device).index_select(0, allowed.view(torch.uint8).int().flatten())
    return logits.add_(penalties.view(len(logits), -1)[:, : logits.shape[1]])


def masks_of(is_allowed: Tensor) -> Tensor:
    """Pack booleans [N, V] into masks."""
    padded = torch.nn.functional.pad(is_allowed.view(torch.uint8), (0, -is_allowed.shape[1] % WORD))
    bits = padded.view(torch.int64)  # eight of them, a byte each
    return (bits * 0x0102040810204080 >> 56).to(torch.uint8).view(torch.int32)  # the product lines them up at the top


@cache
def _penalties(device: torch.device) -> Tensor:
    """For each value of a byte, what to add to the logits of its eight tokens."""
    with torch.inference_mode(False):
        is_banned = (torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device)) & 1 == 0
        return torch.zeros(256, 8, device=device).masked_fill_(is_banned, -math.inf)
