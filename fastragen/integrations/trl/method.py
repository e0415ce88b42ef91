"""RAGEN-2's method in TRL's `GRPOTrainer`: the collapse metrics, and the filter."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor
from transformers import TrainerCallback

from fastragen.algo.filter import snr_filter
from fastragen.integrations.monitor import CollapseMonitor
from fastragen.integrations.trl.wrapping import check_trainer, has_callback, holds_images, wrap

logger = logging.getLogger(__name__)

_WEIGHT = "snr_weight"  # a column of the batch, which TRL shuffles and splits with the rest
_TOKEN_LOSSES = ("dapo", "cispo", "vespo")  # divided by the batch's tokens; the others, by a micro-batch's size


class CollapseCallback(TrainerCallback):
    """Logs the collapse metrics at the first step, and then `every` so many. Other options are `CollapseMonitor`'s."""

    def __init__(self, trainer: Any, *, every: int = 5, stop: bool = False, **options: Any) -> None:
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a positive integer, not {every!r}")
        check_trainer(trainer)
        zero3 = trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3
        if trainer.is_fsdp_enabled or zero3:
            raise ValueError(
                "CollapseCallback needs the whole model on a device, which FSDP and ZeRO-3 do not give. "
                "Set log_completions=True, and run `fastragen diagnose` on the files"
            )
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self.monitor = CollapseMonitor(tokenizer, **{"temperature": trainer.temperature} | options)
        self._trainer = trainer
        self._every = every
        self._stop = stop
        self._due = 1
        self._should_stop = False
        wrap(trainer, "_generate", self._generate)  # last, so that a refusal leaves the trainer as it was

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step and (file := _state_file(args, state)).exists():
            self.monitor.load_state_dict(json.loads(file.read_bytes()))
        elif state.global_step and state.is_world_process_zero:
            logger.warning("There is no %s, so the collapse alarm takes its early values from here on.", file)
        self._due = self._after(state.global_step) if state.global_step else 1

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            _state_file(args, state).write_text(json.dumps(self.monitor.state_dict()), encoding="utf-8")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stop and self._should_stop:
            control.should_training_stop = control.should_log = True

    def _generate(self, generate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        trainer = self._trainer
        result = generate(*arguments, **keywords)
        if trainer.model.training and (step := trainer.state.global_step + 1) >= self._due:
            self._due = self._after(step)
            (prompts, replies, tool_masks) = result[:3]
            if tool_masks is not None:  # only up to the first tool's result
                replies = [reply[: [*mask, 0].index(0)] for reply, mask in zip(replies, tool_masks, strict=True)]
            prompts = gather_object(prompts)
            replies = gather_object(replies)
            outcome: list[Any] = [None, None]
            if trainer.accelerator.is_main_process:
                model = trainer.accelerator.unwrap_model(trainer.model)
                groups = [row // trainer.num_generations for row in range(len(prompts))]
                with trainer.accelerator.autocast():
                    metrics = self.monitor.update(model, prompts, replies, group_ids=groups, step=step)
                outcome = [metrics, self.monitor.should_stop]
            metrics, self._should_stop = broadcast_object_list(outcome)
            _log(trainer, metrics)
        return result

    def _after(self, step: int) -> int:
        return (step // self._every + 1) * self._every


def add_snr_filter(trainer: Any, **options: Any) -> None:
    """Train only on the groups that `snr_filter(rewards, **options)` keeps. The loss averages over those alone."""
    check_trainer(trainer)
    snr_filter([[0.0, 1.0]], **options)  # a bad option fails here, not after the first generation
    if has_callback(trainer, _Filter):
        raise ValueError("this trainer has the filter already")
    trainer.add_callback(_Filter(trainer, options))


class _Filter(TrainerCallback):
    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self.trainer = trainer
        self.options = options
        self.any_kept = False
        wrap(trainer, "_calculate_rewards", self._note_rewards)
        wrap(trainer, "_generate_and_score_completions", self._mark)
        wrap(trainer, "_compute_loss", self._loss)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not self.any_kept:  # on a gradient of zero, momentum and weight decay would still move the weights
            self.trainer.model.zero_grad(set_to_none=True)
        self.any_kept = False

    def _note_rewards(self, calculate: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        self.rewards = calculate(*arguments, **keywords)  # [every rank's completions, reward functions]
        return self.rewards

    def _mark(self, generate: Callable[..., dict], *arguments: Any, **keywords: Any) -> dict:
        trainer = self.trainer
        batch = generate(*arguments, **keywords)
        if not trainer.model.training:
            return batch
        if holds_images(batch):
            raise ValueError("add_snr_filter supports text only, and this batch holds images")
        scored = ~self.rewards.isnan().all(1)
        # Rounded to what fp32 holds, so that equal sums of different parts do not look like variance.
        totals = (self.rewards.double() * trainer.reward_weights.to(scored.device)).nansum(1).round(decimals=6)
        groups = torch.arange(len(totals), device=scored.device) // trainer.num_generations
        keep = torch.zeros_like(scored)
        if scored.any():
            keep[scored] = snr_filter(totals[scored], groups[scored], **self.options).mask
        mine = keep.view(trainer.accelerator.num_processes, -1)[trainer.accelerator.process_index]
        tokens = (batch["completion_mask"] * batch.get("tool_mask", 1))[mine].sum()
        kept = len(groups[keep].unique())
        _log(trainer, {"rollout/groups_kept": kept, "rollout/filter_kept_ratio": kept / len(groups.unique())})
        weights = mine * (len(keep) / keep.sum().clamp(min=1))
        return batch | {_WEIGHT: weights, "num_items_in_batch": trainer.accelerator.gather(tokens).sum()}

    def _loss(self, compute: Callable[..., Tensor], model: Any, batch: dict[str, Any]) -> Tensor:
        if _WEIGHT not in batch:
            return compute(model, batch)
        weights = batch[_WEIGHT]
        loss_type = self.trainer.loss_type
        most = int(self.trainer.accelerator.gather(weights.count_nonzero()).max())
        self.any_kept |= most > 0
        # TRL's collectives need every rank to run equally many rows, and at least one. The fillers are masked.
        rows = weights.argsort(descending=True, stable=True)[: max(most, 1)]
        kept = {name: value[rows] if getattr(value, "ndim", 0) else value for name, value in batch.items()}
        kept["tool_mask"] = kept.get("tool_mask", kept["completion_mask"]) * (weights[rows, None] > 0)
        if loss_type in _TOKEN_LOSSES:
            return compute(model, kept) * weights.any()
        return compute(model, kept) * (
            weights.mean() if loss_type == "bnpo" else weights.max() * len(rows) / len(weights)
        )


def _log(trainer: Any, metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        trainer._metrics["train"][name].append(value)


def _state_file(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"checkpoint-{state.global_step}" / "collapse_monitor.json"
