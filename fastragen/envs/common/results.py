"""Hold what a task returns to the interface."""

from collections.abc import Mapping
from typing import Any

from fastragen.data.messages import Observation, illustrated, read_conversation

LARGEST_REWARD = 1e30  # returns and advantages must fit in fp32


def checked_reset(result: Any) -> tuple[Observation, Mapping[str, Any]]:
    return _checked("reset", result, "observation", "info")


def checked_step(result: Any) -> tuple[Observation, float, bool, bool, Mapping[str, Any]]:
    names = "observation", "reward", "terminated", "truncated", "info"
    result = _checked("step", result, *names)
    _, reward, terminated, truncated, info = result
    if not hasattr(reward, "__float__") or not abs(float(reward)) <= LARGEST_REWARD:  # written so that NaN fails
        raise ValueError(
            f"step must return a finite number within ±{LARGEST_REWARD:g} as the reward, not {reward!r:.80}"
        )
    check_flag("terminated", terminated)
    check_flag("truncated", truncated)
    for key in ("success", "invalid"):
        check_flag(f"info[{key!r}]", info.get(key))
    return result


def as_number(value: Any) -> float | None:
    """Return a number, a bool or a tensor of one item as a float. None for anything else, and if it is not finite."""
    try:
        number = float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if number is not None and abs(number) <= LARGEST_REWARD else None


def check_flag(name: str, value: Any) -> None:
    """Refuse what Python takes for true though it may not mean that: "false", NaN or [False]."""
    is_text = isinstance(value, str | bytes)
    is_nan = bool(value != value)
    holds_flags = isinstance(value, list | tuple) and any(isinstance(item, bool) for item in value)
    if (is_text and value) or is_nan or holds_flags:
        raise TypeError(f"step must return {name} as a bool, not {value!r:.80}")


def _checked(method: str, result: Any, *names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise TypeError(f"{method} must return ({', '.join(names)}), not {result!r:.80}")
    observation, *rest = result
    if (with_images := illustrated(observation, "an image of the observation")) is not None:
        observation = with_images
    elif isinstance(observation, list) and observation and all(isinstance(item, str) for item in observation):
        observation = "".join(observation)  # a turn without an image
    are_messages = isinstance(observation, list) and all(isinstance(item, dict) for item in observation)
    if not (isinstance(observation, str) or are_messages) or not isinstance(rest[-1], Mapping):
        raise TypeError(
            f"{method} must return text as the observation, or messages, or a PIL image, or a list of texts and such "
            f"images, and a dict as the info, not {result!r:.80}"
        )
    return read_conversation(observation) if are_messages else observation, *rest
