"""Estimate the paper's dominance ratio, |g_reg| / (|g_task| + |g_reg|), without a further pass through the model.

The paper takes gradients with respect to the weights. These are with respect to the logits, where the squared norms
have unbiased estimates from the sampled token alone. With p its probability and H the entropy, that of log p is 1 − p,
and that of H is p (log p + H)².
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastragen.update.policy_loss import Terms


def with_squared_norms(
    terms_of: Callable[[Tensor, Tensor], Terms], logprobs: Tensor, entropy: Tensor, weights: Tensor
) -> tuple[Terms, Tensor]:
    """Return these tokens' terms, and the squared norms of the task's gradient and of the regularizers'."""
    inputs = logprobs.detach().requires_grad_(), entropy.detach().requires_grad_()
    terms = terms_of(*inputs)
    probabilities = logprobs.detach().exp()
    sizes = 1 - probabilities, probabilities * (logprobs + entropy).detach().square()

    def slopes(name: str) -> tuple[Tensor, ...]:
        return torch.autograd.grad(terms[name], inputs, weights, retain_graph=True, materialize_grads=True)

    task = torch.stack(slopes("policy_loss"))
    both = torch.stack([task, torch.stack(slopes("loss")) - task])
    return {name: values.detach() for name, values in terms.items()}, (both.square() * torch.stack(sizes)).sum((1, 2))


def dominance(task: float, regularizers: float) -> float:
    """Return the ratio, from the two squared norms."""
    return regularizers**0.5 / (task**0.5 + regularizers**0.5) if regularizers else 0.0
