"""Watch for collapse from any training loop."""

import logging
import random
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastragen.algo.arrays import as_integers
from fastragen.collapse import alarm
from fastragen.collapse.meter import Meter, grouped_sample
from fastragen.collapse.reasoning import TAGS, check_tags, split_reasoning
from fastragen.config.schema import check_convention
from fastragen.model.scoring import context_of, cross_score
from fastragen_kernels.tree import Indices

logger = logging.getLogger(__name__)

STATE_VERSION = 1
MOST_GROUPS = 16  # a batch may hold hundreds, and each is a column of the matrix


class CollapseMonitor:
    """Measures batches as training goes, keeps the moving averages, and logs a warning when reasoning collapses.

    With a `tokenizer`, reasoning is what lies between `tags`. Without one, it is the whole response.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        tags: Sequence[str] = TAGS,
        samples: int = 64,
        window: int = 3,
        temperature: float = 1.0,
        token_budget: int = 4096,
        convention: str = "paper",
    ) -> None:
        check_convention(convention)
        for name, value, least in (("samples", samples, 2), ("window", window, 1)):
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        self._tokenizer = tokenizer
        self._tags = check_tags(tags)
        self._window = window
        self._samples = samples
        self._convention = convention
        self._scoring: dict[str, Any] = {"temperature": temperature, "token_budget": token_budget}
        self._history: list[dict[str, float]] = []
        self._alarm = alarm.Alarm(window)
        self._averages: dict[str, float] = {}
        self._said: set[str] = set()

    def update(
        self,
        model: Any,
        prompts: Any,
        responses: Any,
        *,
        prompt_mask: Any = None,
        response_mask: Any = None,
        group_ids: Sequence[Hashable] | None = None,
        step: int | None = None,
    ) -> dict[str, float]:
        """Measure one unfiltered batch, which has a row for each response. Call this before the weights change.

        Rows are lists of token ids, or a padded tensor with its mask. `model` is a transformers causal LM, or a
        function from a padded batch in verl's layout to the log-probs of its responses.
        """
        xs = _rows("prompt", prompts, prompt_mask)
        replies = _rows("response", responses, response_mask)
        groups: list[Any] = list(map(tuple, xs)) if group_ids is None else list(map(_listed, _listed(group_ids)))
        if not len(xs) == len(replies) == len(groups) > 0:
            raise ValueError(f"there are {len(xs)} prompts, {len(replies)} responses and {len(groups)} group ids")
        step = len(self._history) + 1 if step is None else step
        rng = random.Random(step)
        names = list(dict.fromkeys(groups))
        chosen = set(rng.sample(names, min(len(names), MOST_GROUPS)))
        xs, replies, groups = (
            [v for v, g in zip(rows, groups, strict=True) if g in chosen] for rows in (xs, replies, groups)
        )
        if self._tokenizer is not None:
            opening, replies, tagged = split_reasoning(xs, replies, self._tokenizer.decode, self._tags)
            xs = [prompt + opening for prompt in xs]
            if not tagged:
                self._say_once(f"Most responses do not open with {self._tags[0]}, so each counts whole as reasoning.")
        values: dict[str, float] = {"empty_reasoning": replies.count([])}
        if any(replies):
            sample = grouped_sample(groups, xs, replies, self._samples, rng)
            if len({prompt.tobytes() for prompt in sample.prompts}) > 1:
                meter = self._meter(model)
                values |= meter.score(alarm.FIRST_TURN, sample)[0]
                self._averages = meter.state_dict()
            else:
                self._say_once("A batch has a single prompt, and MI needs at least two. It is not measured there.")
        metrics = {f"{alarm.FIRST_TURN}/{name}": value for name, value in values.items()}
        self._history.append({"step": step} | metrics)
        self._alarm.add(self._history[-1])
        for warning in self._alarm.warnings():
            logger.warning(warning)
        return metrics | self._alarm.metrics()

    @property
    def regime(self) -> str | None:
        """The current one of the four regimes, or "inconclusive". None until there have been `window` measurements."""
        found = self._alarm.states()[""]
        return found[-1].regime if found else None

    @property
    def should_stop(self) -> bool:
        """Whether reasoning once depended on the prompt, and has since collapsed."""
        return self._alarm.reason_to_stop() is not None

    def state_dict(self) -> dict[str, Any]:
        """Return the monitor's state as plain data, which JSON can hold."""
        return deepcopy({"version": STATE_VERSION, "history": self._history, "averages": self._averages})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise ValueError(f"this is not a monitor's state of version {STATE_VERSION}: {state!r:.60}")
        self._history, self._averages = deepcopy((state["history"], state["averages"]))
        self._alarm = alarm.Alarm(self._window, self._history)

    def _meter(self, model: Any) -> Meter:
        if isinstance(model, torch.nn.Module):
            model = getattr(model, "get_base_model", lambda: model)()  # peft's wrapper
            score = partial(cross_score, model, **self._scoring)
            context = context_of(model)
        else:
            score = partial(_score_padded, model)
            context = None
        meter = Meter(score, self._samples, self._convention, context)
        meter.load_state_dict(self._averages)
        return meter

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _rows(name: str, rows: Any, mask: Any) -> list[list[int]]:
    """Return the first run of unmasked tokens in each row. In a multi-turn response that is the first turn."""
    if mask is None:
        if isinstance(rows, Tensor | np.ndarray):
            raise ValueError(f"{name}s is a padded batch, so {name}_mask is needed. Or pass lists of token ids")
        return [as_integers(f"{name}s", row).tolist() for row in rows]
    rows = as_integers(f"{name}s", rows).cpu()
    mask = torch.as_tensor(mask).bool().cpu()
    if rows.ndim != 2 or rows.shape != mask.shape:
        raise ValueError(f"{name}s has shape {tuple(rows.shape)}, but {name}_mask has {tuple(mask.shape)}")
    if name == "response":
        mask = mask & ((~mask & (mask.cumsum(1) > 0)).cumsum(1) == 0)
    return [row[keep].tolist() for row, keep in zip(rows, mask, strict=True)]


def _score_padded(
    logprobs: Callable[[dict[str, Tensor]], Tensor], prompts: Sequence[Indices], reasonings: Sequence[Indices]
) -> Tensor:
    def padded(rows: Sequence[Indices], side: str) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, -1, side)

    xs = padded(prompts, "left").repeat(len(reasonings), 1)
    zs = padded(reasonings, "right").repeat_interleave(len(prompts), 0)
    tokens = torch.cat([xs, zs], 1)
    mask = (tokens >= 0).long()
    batch = {"input_ids": tokens, "prompts": xs, "responses": zs, "position_ids": mask.cumsum(1) - 1}
    masks = {"attention_mask": mask, "response_mask": (zs >= 0).long()}
    result = logprobs({name: ids.clamp(min=0) for name, ids in batch.items()} | masks)
    if not isinstance(result, Tensor) or result.shape != zs.shape:
        raise ValueError(f"the function must return a tensor of log-probs shaped like its responses, {tuple(zs.shape)}")
    return result.detach().cpu().double().where(zs >= 0, 0).sum(1).view(len(reasonings), len(prompts))
