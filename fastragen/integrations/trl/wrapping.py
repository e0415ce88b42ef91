"""TRL's callbacks see neither completions nor losses, so we wrap private methods of the one trainer that is given."""

from collections.abc import Callable
from functools import partial
from typing import Any

_WRAPPED = (
    "_generate",
    "_calculate_rewards",
    "_generate_and_score_completions",
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
)


def check_trainer(trainer: Any) -> None:
    if lacking := [name for name in (*_WRAPPED, "loss_type") if not hasattr(trainer, name)]:
        raise TypeError(
            f"trainer must be a GRPOTrainer like TRL 1.20's, but this {type(trainer).__name__} has no {lacking[0]}"
        )


def wrap(trainer: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the method that it replaces as its first argument."""
    setattr(trainer, method, partial(wrapper, getattr(trainer, method)))


def has_callback(trainer: Any, kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in trainer.callback_handler.callbacks)


def holds_images(batch: dict[str, Any]) -> bool:
    return any(batch.get(name) is not None for name in ("pixel_values", "images"))
