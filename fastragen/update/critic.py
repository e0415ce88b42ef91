"""PPO's critic: a second copy of the model, whose head gives one value in place of the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from fastragen.algo.objective import value_loss
from fastragen.config import Config
from fastragen.model.scoring import Scorer
from fastragen.update.batch import Batch, average
from fastragen.update.optimizer import Optimizer


def add_value_head(model: Any) -> None:
    """It starts at 0, so that the first advantages are plain returns and not noise."""
    old = model.get_output_embeddings()
    head = nn.Linear(old.in_features, 1, device="meta").to_empty(device=old.weight.device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    model.set_output_embeddings(head)


class Critic:
    def __init__(self, scorer: Scorer, config: Config) -> None:
        self.scorer, self.config = scorer, config.critic
        self.optimizer = Optimizer(scorer.decoder.model, config.critic.lr, config.train)

    def values(self, batch: Batch) -> Tensor:
        """For each sampled token, the value of the state from which it was chosen."""
        return self.scorer.collect(batch.targets, _values)

    def update(self, batches: list[Batch], step: int) -> dict[str, float]:
        reports = [self.accumulate_gradients(batch) | self.optimizer.apply_gradients(step) for batch in batches]
        values, returns = (torch.cat([batch.columns[name] for batch in batches]) for name in ("old_values", "returns"))
        metrics = average(reports, "critic") | {"critic/value": values.mean().item()}
        if (spread := returns.var(correction=0)) > 0:
            metrics["critic/explained_variance"] = 1 - ((returns - values).var(correction=0) / spread).item()
        return metrics

    def accumulate_gradients(self, batch: Batch) -> dict[str, float]:
        old, returns, world = batch.columns["old_values"], batch.columns["returns"], self.scorer.world
        total = old.new_zeros(())
        for slots, values in self.scorer.sweep(batch.targets, _values):
            loss = value_loss(values, old[slots], returns[slots], self.config.value_clip).sum() / len(old)
            (loss * world.size).backward()  # FSDP averages gradients over the ranks, and their sum is wanted
            total += loss.detach()
        return {"loss": world.sum(total).item()}


def _values(slots: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, **_: Any) -> Tensor:
    return hidden.float() @ weight[0].float() + bias.float()
