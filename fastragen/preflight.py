"""Everything that can be checked before weights are loaded."""

import logging
import sys
from dataclasses import dataclass
from typing import Any

import torch

from fastragen.config import Config
from fastragen.envs import Task, load_task
from fastragen.errors import UserError
from fastragen.model.loading import choose_device, choose_dtype, inspect_model
from fastragen.selfcheck import check_attention, check_kernels
from fastragen_kernels._arguments import uses_triton

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    task: Task
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype
    context: int
    kernels: str
    attention: str

    def describe(self, config: Config) -> str:
        return (
            f"Training {config.model.name} on {config.env.name}, into {config.output_dir}\n"
            f"device {self.device}, {str(self.dtype).removeprefix('torch.')}, engine native, kernels {self.kernels}, "
            f"attention {self.attention}, convention {config.convention}"
        )


def preflight(config: Config) -> Plan:
    task = load_task(config.env)
    _build_once(task, config.env.name)
    if config.rollout.engine == "vllm":
        raise UserError("rollout.engine: this version has the native engine only. Set rollout.engine=native.")
    if config.rollout.group_size == 1:
        logger.warning("With rollout.group_size 1 every advantage is 0, so only the entropy and KL terms train.")
    device = choose_device(config.model)
    dtype, kernels = choose_dtype(config.model, device), _choose_kernels(config, device)
    model, tokenizer = inspect_model(config.model.name)
    model = model.get_text_config()
    context = _context(config, getattr(model, "max_position_embeddings", None))
    if kernels == "triton":
        check_kernels(device, dtype, model.hidden_size, getattr(model, "final_logit_softcapping", None))
    attention = check_attention(device, dtype, getattr(model, "attn_logit_softcapping", None))
    return Plan(task, tokenizer, device, dtype, context, kernels, attention)


def _build_once(task: Task, name: str) -> None:
    """This also loads any data set, outside the time limit on an episode's calls."""
    try:
        env = task.make()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"env: building {name} failed with {type(error).__name__}: {error}") from error
    if hasattr(env, "close"):
        env.close()


def _choose_kernels(config: Config, device: torch.device) -> str:
    try:
        return "triton" if uses_triton(config.train.kernels, device) else "torch"
    except ValueError as error:
        raise UserError(f"train.kernels: {error}") from None


def _context(config: Config, model_limit: int | None) -> int:
    wanted = config.rollout.max_context
    if wanted is not None and model_limit is not None and wanted > model_limit:
        raise UserError(f"rollout.max_context is {wanted}, but the model's context is {model_limit}. Lower it.")
    return wanted or model_limit or sys.maxsize
