"""Prefix sharing for TRL's `GRPOTrainer`, with the optimizer steps that it would have taken without.

TRL shuffles a group's rows over the micro-batches of a step, where they could share nothing. So the rows of each step
are sorted by prompt, and dealt out again. For most losses that changes nothing, as they are sums over rows.

A loss that averages within a micro-batch would change. For those, the sorted rows are first scored without gradients,
and TRL's loss runs on its own micro-batches of these scores. Each sorted micro-batch then carries its rows' part of
that gradient back through the model.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from fastragen.integrations.sharing import obstacle_to_sharing, shared_logprobs
from fastragen.integrations.trl.wrapping import check_trainer, has_callback, holds_images, wrap

logger = logging.getLogger(__name__)

Batch = dict[str, Any]

VERSIONS = "1.20", "1.21"  # in which the losses and the order of micro-batches have been tested
_SUMS_OVER_ROWS = "grpo", "sapo", "dr_grpo", "dapo", "cispo", "vespo", "luspo"
_OVERRIDDEN_BY_US = "compute_loss", "_compute_loss", "_prepare_inputs", "_get_per_token_logps_and_entropies"


def share_prefixes(trainer: Any) -> None:
    """Make a `GRPOTrainer` compute each shared prefix once, for the policy and the reference. Call before `train()`."""
    import trl

    if ".".join(trl.__version__.split(".")[:2]) not in VERSIONS:
        raise ValueError(
            f"share_prefixes supports TRL {' and '.join(VERSIONS)}, but this is {trl.__version__}. "
            f"Run `pip install 'trl=={VERSIONS[-1]}.*'`, or call fastragen.shared_logprobs from a subclass"
        )
    check_trainer(trainer)
    if has_callback(trainer, _Sharing):
        raise ValueError("this trainer shares prefixes already")
    for name in _OVERRIDDEN_BY_US:
        if getattr(type(trainer), name) is not getattr(trl.GRPOTrainer, name):
            raise ValueError(
                f"{type(trainer).__name__} has its own {name}, whose results share_prefixes might change. "
                "Call fastragen.shared_logprobs from it instead"
            )
    if trainer.aux_loss_enabled:
        raise ValueError(
            "The experts' balancing loss counts every copy of a prompt, and share_prefixes computes only one. "
            "Set router_aux_loss_coef=0"
        )
    if obstacle := _obstacle_in_training(trainer.model):
        logger.warning("Prefixes are not shared, because %s. The trainer is left as it was.", obstacle)
    else:
        trainer.add_callback(_Sharing(trainer))


def _obstacle_in_training(model: nn.Module) -> str | None:
    modes = {module: module.training for module in model.modules()}
    try:
        return obstacle_to_sharing(model.train())
    finally:
        for module, mode in modes.items():
            module.training = mode


class _Share(NamedTuple):
    """A sorted micro-batch, when the loss has been computed beforehand."""

    loss: Tensor  # to report
    gradient: Tensor  # [rows, completion tokens, 2], at the log-probs and the entropies


class _Sharing(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._left_in_step: int | None = None  # micro-batches that are not yet regrouped
        self._waiting: deque[Batch] = deque()
        self._unscored: list[Batch] = []  # TRL's own micro-batches, if its loss must see those
        self._shares: deque[_Share] = deque()
        self._look_up: Callable[[Tensor, Tensor, int], Tensor] | None = None
        trainer._get_per_token_logps_and_entropies = self._logprobs_and_entropy
        wrap(trainer, "_prepare_inputs", self._next_batch)
        wrap(trainer, "compute_loss", self._loss)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._left_in_step = None
        self._waiting.clear()  # of a run that was interrupted
        self._shares.clear()

    def _logprobs_and_entropy(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        **others: Any,
    ) -> tuple[Tensor, Tensor | None, None]:
        _check_text(others)
        if self._look_up is not None:
            scores = self._look_up(input_ids, attention_mask, logits_to_keep)
        else:
            size = batch_size or len(input_ids)
            parts = zip(input_ids.split(size), attention_mask.split(size), strict=True)
            scores = torch.cat([self._scores(model, *part, logits_to_keep) for part in parts])
        return scores[..., 0], scores[..., 1] if compute_entropy else None, None

    def _scores(self, model: Any, input_ids: Tensor, attention_mask: Tensor, width: int) -> Tensor:
        """Return the log-probs and entropies of the last `width` columns, as [rows, width, 2]."""
        trainer = self._trainer
        loss_mask = attention_mask.clone()
        loss_mask[:, :-width] = 0
        options = {"temperature": trainer.temperature, "fp32_head": trainer.args.cast_lm_head_to_fp32}
        with trainer.accelerator.autocast():
            return torch.stack(shared_logprobs(model, input_ids, attention_mask, loss_mask, **options), 2)[:, -width:]

    def _next_batch(self, prepare: Callable[[Any], Batch], inputs: Any) -> Batch:
        trainer = self._trainer
        batch = prepare(inputs)
        if not trainer.model.training:
            return batch
        if not self._waiting:
            # Rows may move only among the micro-batches of one optimizer step and one generation.
            _check_text(batch)
            left = self._left_in_step or trainer.current_gradient_accumulation_steps
            own = trainer._buffered_inputs[trainer._step % trainer.args.steps_per_generation :][:left]
            self._left_in_step = left - len(own)
            self._waiting.extend(_sorted_by_prompt(own) if len(own) > 1 else own)
            self._unscored = own if len(own) > 1 and not self._is_a_sum_over_rows() else []
        return self._waiting.popleft()

    def _is_a_sum_over_rows(self) -> bool:
        trainer = self._trainer
        has_entropy_terms = trainer._entropy_bonus_enabled or trainer.top_entropy_quantile < 1
        return trainer.loss_type in _SUMS_OVER_ROWS and not has_entropy_terms

    def _loss(self, compute: Callable[..., Tensor], model: Any, batch: Batch, *others: Any, **options: Any) -> Tensor:
        if self._unscored:
            own, self._unscored = self._unscored, []
            by_prompt = [batch, *self._waiting]
            self._shares.extend(self._divide(model, own, by_prompt, lambda b: compute(model, b, *others, **options)))
        if not self._shares:
            return compute(model, batch, *others, **options)
        loss, gradient = self._shares.popleft()
        input_ids, attention_mask, width = _inputs_of(batch)
        has_gradient = gradient.flatten(1).any(1)  # a row that the filter dropped has none
        carrier = (self._scores(model, input_ids, attention_mask * has_gradient[:, None], width) * gradient).sum()
        return loss + (carrier - carrier.detach())

    def _divide(
        self, model: Any, own: list[Batch], by_prompt: list[Batch], loss_of: Callable[[Batch], Tensor]
    ) -> list[_Share]:
        """Compute TRL's loss on its `own` micro-batches, and divide its gradient among the sorted ones."""
        with torch.no_grad():
            table = torch.cat([self._scores(model, *_inputs_of(batch)) for batch in by_prompt])
        table.requires_grad_()
        # The filter hands on only some rows, so they are found by their tokens. Equal rows share one entry.
        rows = {key: row for row, key in enumerate(key for batch in by_prompt for key in _keys(*_inputs_of(batch)[:2]))}
        accelerator = self._trainer.accelerator
        was_last = accelerator.sync_gradients
        losses = []
        try:
            self._look_up = lambda ids, mask, width: table[[rows[key] for key in _keys(ids, mask)], :width]
            for batch in own:
                # TRL's adaptive entropy bonus acts at a step's last micro-batch.
                accelerator.sync_gradients = batch is own[-1] and not self._left_in_step
                losses.append(loss_of(batch))
        finally:
            self._look_up = None
            accelerator.sync_gradients = was_last
        (gradient,) = torch.autograd.grad(losses, table)
        return list(map(_Share, (loss.detach() for loss in losses), gradient.chunk(len(own))))


def _check_text(batch: Batch) -> None:
    if holds_images(batch):
        raise ValueError("share_prefixes supports text only, and this batch holds images")
    if batch.get("sampling_mask") is not None:
        raise ValueError(
            "share_prefixes scores over the whole vocabulary. With vLLM, set top_p=1, top_k=0 and no min_p"
        )


def _inputs_of(batch: Batch) -> tuple[Tensor, Tensor, int]:
    input_ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    return input_ids, torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1), batch["completion_ids"].shape[1]


def _keys(input_ids: Tensor, attention_mask: Tensor) -> list[bytes]:
    """Return each row's tokens, without its padding on the right. Equal prompts sort together."""
    return [row.tobytes().rstrip(b"\0") for row in ((input_ids + 1) * attention_mask).cpu().numpy()]


def _sorted_by_prompt(batches: list[Batch]) -> list[Batch]:
    """Deal the same rows into as many micro-batches again. TRL has trimmed each to its own longest completion."""
    keys = [key for batch in batches for key in _keys(*_inputs_of(batch)[:2])]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    columns = {}
    for name, first in batches[0].items():
        if isinstance(first, Tensor) and first.ndim:
            parts = [batch[name] for batch in batches]
            if first.ndim > 1:
                width = max(part.shape[1] for part in parts)
                parts = [nn.functional.pad(part, (0, width - part.shape[1])) for part in parts]
            columns[name] = torch.cat(parts)[order].chunk(len(batches))
    return [batch | {name: parts[index] for name, parts in columns.items()} for index, batch in enumerate(batches)]
