"""Turn a loss over episodes into one over tokens, which the fused head can take a block at a time.

A loss that treats each token by itself is simply called on each block. Any other needs its episode's log-probs
together, and those may be spread over several pieces or ranks. So they are first computed without gradients, and the
loss is differentiated with respect to them alone. By the chain rule, the loss that is linear in each log-prob, with
those slopes, has exactly the same gradient, and treats each token by itself. That costs one more forward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastragen.algo import losses
from fastragen.algo.losses import correction_weights
from fastragen.config.schema import AlgorithmConfig, Correction
from fastragen.errors import first_line
from fastragen.model.scoring import Scorer
from fastragen.update.batch import Batch
from fastragen.update.own_functions import NamedFunction

Terms = dict[str, Tensor]  # for each token: "policy_loss", and figures to log
TokenLoss = Callable[[Tensor, Tensor, Tensor], Terms]  # of some tokens' log-probs, entropies and slots

_TOKENWISE = (losses.clipped_surrogate, losses.cispo, losses.likelihood)


class PolicyLoss:
    def __init__(self, function: NamedFunction, config: AlgorithmConfig, correction: Correction) -> None:
        self.function = function
        self.config = config
        self.correction = correction

    @property
    def takes_the_reference(self) -> bool:
        return "reference_logprobs" in self.function.wanted

    def for_batch(self, batch: Batch, weights: Tensor, policy: Scorer) -> TokenLoss:
        """Return the loss of a batch whose tokens have these `weights`. All ranks must call this."""
        function = self.function.function
        is_on_policy = batch.old_logprobs is None  # then GSPO's ratio is 1, whichever tokens it is taken over
        if any(function is known for known in _TOKENWISE) or (function is losses.gspo and is_on_policy):
            return partial(self._terms, batch)
        logprobs, entropy = policy.logprobs_and_entropy(batch.targets)
        return policy.world.together(partial(self._linearized, batch, weights, logprobs, entropy))

    def _linearized(self, batch: Batch, weights: Tensor, logprobs: Tensor, entropy: Tensor) -> TokenLoss:
        inputs = logprobs.requires_grad_(), entropy.requires_grad_()
        spans = batch.spans()
        episodes = zip(batch.episodes, spans, strict=True)
        parts = [self._terms(batch, logprobs[span], entropy[span], span, episode) for episode, span in episodes]
        if any(part.keys() != parts[0].keys() for part in parts):
            raise self.function.error("must return the same figures for every episode")
        terms = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        values = terms["policy_loss"]
        if not values.requires_grad:
            raise self.function.error("returned a loss that does not depend on logprobs or entropy. Is it detached?")
        try:
            gradients = torch.autograd.grad(values @ weights, inputs, materialize_grads=True)
        except RuntimeError as error:
            raise self.function.error(f"cannot be differentiated: {first_line(error)}") from error
        if logprobs.isfinite().all():  # or else the model is at fault, and the optimizer skips the step
            self._check_finite("returned a loss", values)
            self._check_finite("has a gradient", gradients[0] + gradients[1])
        by_logprob, by_entropy = (gradient / weights for gradient in gradients)

        def token_loss(logprobs: Tensor, entropy: Tensor, slots: Tensor) -> Terms:
            own = {name: column.detach()[slots] for name, column in terms.items()}
            change = by_logprob[slots] * (logprobs - logprobs.detach()) + by_entropy[slots] * (
                entropy - entropy.detach()
            )
            return own | {"policy_loss": own["policy_loss"] + change}

        return token_loss

    def _terms(
        self, batch: Batch, logprobs: Tensor, entropy: Tensor, slots: Tensor | slice, episode: Any = None
    ) -> Terms:
        """Call the function on some of the batch's tokens."""
        old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs[slots]
        columns = {
            "logprobs": logprobs,
            "entropy": entropy,
            "old_logprobs": old_logprobs,
            "advantages": batch.advantages[slots],
            "engine_logprobs": batch.engine_logprobs[slots],
            "reference_logprobs": None if batch.reference_logprobs is None else batch.reference_logprobs[slots],
        }
        if episode is not None:  # these are views of the batch, which the function might change in place
            columns = {name: None if column is None else column.clone() for name, column in columns.items()}
        result = self.function(**columns, episode=episode, config=self.config)
        has_figures = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        values, figures = result if has_figures else (result, {})
        terms = {"policy_loss": self._for_each_token("the loss", values, logprobs)}
        if self.correction != "none":
            sampled = logprobs, old_logprobs, batch.engine_logprobs[slots], batch.advantages[slots]
            weights, is_cut = correction_weights(self.correction, *sampled, self.config.importance_cap)
            terms = {"policy_loss": terms["policy_loss"] * weights, "corrected_tokens": is_cut.to(logprobs)}
        for name, figure in figures.items():
            figure = logprobs.new_tensor(figure) if isinstance(figure, int | float) else figure
            key = name if name == "clip_fraction" else f"figures/{name}"
            terms[key] = self._for_each_token(repr(name), figure, logprobs).detach()
        return terms

    def _for_each_token(self, what: str, values: Any, logprobs: Tensor) -> Tensor:
        if not isinstance(values, Tensor):
            raise self.function.error(f"must return a tensor as {what}, not {values!r:.60}")
        if values.shape not in ((), logprobs.shape):
            raise self.function.error(
                f"returned the shape {tuple(values.shape)} as {what} of an episode of {len(logprobs)} sampled tokens. "
                "It must return one value for each token, or a single one"
            )
        return values.to(logprobs).expand_as(logprobs)

    def _check_finite(self, what: str, values: Tensor) -> None:
        if len(bad := values[~values.isfinite()]):
            raise self.function.error(f"{what} that is not finite ({bad[0]}), at {len(bad)} of {len(values)} tokens")
