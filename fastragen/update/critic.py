"""PPO's critic: a second copy of the model, whose head gives one value in place of the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from fastragen.algo.losses import value_loss
from fastragen.config.schema import Config
from fastragen.model.scoring import HeadInputs, Scorer
from fastragen.update.batch import Batch, average
from fastragen.update.optimizer import Optimizer
from fastragen_kernels.tree import Target


def add_value_head(model: Any) -> None:
    """Replace the output layer by a value head. It starts at 0, so that the first advantages are not noise."""
    old = model.get_output_embeddings()
    head = nn.Linear(old.in_features, 1, device="meta").to_empty(device=old.weight.device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    model.set_output_embeddings(head)


class Critic:
    def __init__(self, scorer: Scorer, config: Config) -> None:
        self.scorer = scorer
        self.config = config.critic
        self.optimizer = Optimizer(scorer.decoder.model, config.critic.lr, config.train)

    def values(self, targets: list[Target]) -> Tensor:
        """For each sampled token, the value of the state from which it was chosen."""
        return self.scorer.collect(targets, _values)

    def update(self, batches: list[Batch], step: int) -> dict[str, float]:
        """Make one optimizer step for each mini-batch."""
        reports = [self.accumulate_gradients(batch) | self.optimizer.apply_gradients(step) for batch in batches]
        values = torch.cat([_old_values(batch) for batch in batches])
        returns = torch.cat([batch.returns for batch in batches])
        metrics = average(reports, "critic") | {"critic/value": values.mean().item()}
        variance = returns.var(correction=0)
        if variance > 0:
            metrics["critic/explained_variance"] = 1 - ((returns - values).var(correction=0) / variance).item()
        return metrics

    def accumulate_gradients(self, batch: Batch) -> dict[str, float]:
        """Run the forward and backward passes of the value loss."""
        old_values = _old_values(batch)
        world = self.scorer.world
        total = old_values.new_zeros(())
        for slots, values in self.scorer.sweep(batch.targets, _values):
            losses = value_loss(values, old_values[slots], batch.returns[slots], self.config.value_clip)
            loss = losses.sum() / len(old_values)
            (loss * world.size).backward()  # FSDP averages gradients over the ranks, and their sum is wanted
            total += loss.detach()
        return {"loss": world.sum(total).item()}


def _old_values(batch: Batch) -> Tensor:
    assert batch.old_values is not None, "the batch was prepared without a critic"
    return batch.old_values


def _values(inputs: HeadInputs) -> Tensor:
    assert inputs.bias is not None, "a value head has a bias"
    return inputs.hidden.float() @ inputs.weight[0].float() + inputs.bias.float()
