"""AdamW as every trained model gets it: scheduled, clipped, guarded and ready for a checkpoint."""

import logging
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fastragen.config.schema import TrainConfig

logger = logging.getLogger(__name__)


def lr_factor(step: int, steps: int, config: TrainConfig) -> float:
    """Return the share of the peak rate at a step, from 1 to `steps`.

    The decay starts from the peak after the warm-up, and would reach `lr_floor` one step past the last.
    """
    warmup = config.lr_warmup
    if step <= warmup:
        return step / warmup
    if config.lr_schedule == "constant":
        return 1.0
    progress = (step - 1 - warmup) / (steps - warmup)
    remaining = 1 - progress if config.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.lr_floor + (1 - config.lr_floor) * remaining


class Optimizer(torch.optim.AdamW):
    def __init__(self, model: nn.Module, lr: float, config: TrainConfig, idle_steps: int = 0) -> None:
        """The model is not trained in the run's first `idle_steps`."""
        self.steps = config.steps - idle_steps
        self.named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.updates = 0
        self.peak_lr = lr
        self.config = config
        super().__init__(self.named.values(), lr, config.betas, weight_decay=config.weight_decay, fused=True)
        # Made now, not at the first update, so that a checkpoint can be saved from it or loaded into it at any time.
        for parameter in self.named.values():
            moments = {name: torch.zeros_like(parameter.detach()) for name in ("exp_avg", "exp_avg_sq")}
            self.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def live_state(self) -> dict[str, Any]:
        """The tensors that a checkpoint holds."""
        return {
            "model": {name: parameter.detach() for name, parameter in self.named.items()},
            "optimizer": {name: dict(self.state[parameter]) for name, parameter in self.named.items()},
        }

    def apply_gradients(self, step: int) -> dict[str, float]:
        """Clip, update and clear. `step` counts this model's training steps from 1, not its mini-batches."""
        lr = self.peak_lr * lr_factor(step, self.steps, self.config)
        self.param_groups[0]["lr"] = lr
        norm = _as_float(torch.nn.utils.clip_grad_norm_(self.named.values(), self.config.max_grad_norm))
        if math.isfinite(norm):
            self.updates += 1
            self.step()
        else:
            logger.warning("A gradient was not finite, so that mini-batch made no update.")
        self.zero_grad()
        return {"grad_norm": norm, "lr": lr}

    def discard_gradients(self) -> float:
        """Clear the gradients without an update, and return their norm."""
        gradients = [parameter.grad for parameter in self.named.values() if parameter.grad is not None]
        norm = _as_float(torch.nn.utils.get_total_norm(gradients))
        self.zero_grad()
        return norm


def _as_float(norm: Tensor) -> float:
    return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()
