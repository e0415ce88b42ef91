"""What a task is to the trainer, and the checks that hold what it returns to that.

docs/guides/own-tasks.md has more.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fastragen.data.messages import Observation, illustrated, read_conversation
from fastragen.envs.task.rewards import LARGEST_REWARD, Reward
from fastragen.envs.task.splits import Split
from fastragen.envs.task.tools import Tool


class Env(Protocol):
    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Observation, dict[str, Any]]: ...

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]: ...


@dataclass(frozen=True)
class LoadedTask:
    make: Callable[[], Env]  # one instance plays one episode
    max_actions: int  # in one turn
    blocking: bool  # its calls wait on something outside the process, so they run on threads
    kind: type = object  # its class, which chooses its player
    needs_history: bool = False  # a later observation makes no sense without the first
    data_digest: str | None = None  # of a built-in task's data set, so that a resumed run can tell if that has changed
    data_split: Split[Any] | None = None  # of that data set
    counts: Mapping[str, int] = field(default_factory=dict)  # of distinct tasks in "train" and "val", if it says
    has_expert: bool = False
    tools: Sequence[Tool] = ()  # the config's; its `reset` may give more
    rewards: Sequence[Reward] = ()  # they score an episode when it has ended
    deciders: Sequence[str] = ()  # the names of the rewards that decide success
    is_judged_by_rewards: bool = False  # the config has marked those, so they overrule the task
    success_reward: float = 1.0
    has_fixed_rewards: bool = False  # the paper's, which stand even if the model gives no answer
    needs_a_reward: bool = True  # or else a teacher trains its episodes
    rewards_block: bool = False
    gives_images: bool | None = False  # None if only a `reset` can tell
    # Only built-in tasks say these.
    gives_tools: bool = False
    gives_messages: bool = False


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
