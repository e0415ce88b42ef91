"""Restrict vLLM's logits just before it samples, with the native engine's own code.

vLLM can return the sets that it drew from, but only under top-k and never for greedy requests, and its grammars would
need a tokenizer and a second reading of each schema.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastragen.engines.protocol import Request, Sampling
from fastragen.engines.restriction import Restriction
from fastragen.episode import TokenSet

_LABEL = "fastragen"  # among a request's extra arguments


class _Label(NamedTuple):
    """What all tensor-parallel ranks know of a restricted request."""

    name: str
    sampling: Sampling
    has_grammar: bool


@dataclass
class _Watched:
    request: Request
    draws: dict[int, tuple[Restriction, int]] = field(default_factory=dict)  # by the token's number in the reply


class RestrictingSampler:
    """Takes the place of the sampler in vLLM's model runner, and passes everything on to it."""

    def __init__(self, llm: Any, has_kernel: bool, share: Callable[[Any], Any]) -> None:
        """`share` gives every tensor-parallel rank the first one's value, as only that has the grammars."""
        core = llm.llm_engine.engine_core.engine_core
        self._runner = core.model_executor.driver_worker.model_runner
        self._scheduler = core.scheduler
        self._has_kernel = has_kernel
        self._share = share
        self._watched: dict[str, _Watched] = {}
        self._sampler, self._runner.sampler = self._runner.sampler, self
        self._newest: Callable[[str], int]  # the token that the last step drew for a request

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def watch(self, name: str, request: Request) -> dict[str, Any]:
        """Return the sampling parameters that send a request's logits through here."""
        self._watched[name] = _Watched(request)
        labelled = {"extra_args": {_LABEL: _Label(name, request.sampling, request.allowed is not None)}}
        return labelled | ({"top_p": 1.0, "top_k": 0} if request.sampling.keeps_sets else {})

    def forget(self, names: Sequence[str]) -> None:
        for name in names:
            self._watched.pop(name, None)

    def take_set(self, name: str, number: int) -> TokenSet | None:
        """Return the set that a token was drawn from, once vLLM has returned the token."""
        restriction, row = self._watched[name].draws.pop(number)
        return restriction.set_for(row)

    def __call__(self, logits: Tensor, *arguments: Any, **options: Any) -> Any:
        batch = arguments[0] if arguments else self._runner.input_batch  # the newer runner passes its own
        requests = [self._scheduler.requests.get(name) for name in batch.req_ids]
        labels = [None if own is None else (own.sampling_params.extra_args or {}).get(_LABEL) for own in requests]
        if not any(labels):
            return self._sampler(logits, *arguments, **options)
        logits = logits.float().contiguous()
        has_grammar = any(label.has_grammar for label in labels if label)
        watched = [self._watched.get(label.name) if label else None for label in labels]
        allowed: list[TokenSet | None] = [None] * len(labels)
        if has_grammar:
            allowed = self._share(list(map(self._allowed, watched, requests)))
        samplings = [label.sampling if label else Sampling() for label in labels]
        restriction = Restriction(logits, allowed, samplings, self._has_kernel)
        for row, (own, request) in enumerate(zip(watched, requests, strict=True)):
            if own is not None and (number := _number_drawn(request)) is not None:
                own.draws[len(own.request.begun.tokens) + number] = restriction, row
        output = self._sampler(logits, *arguments, **options)
        if has_grammar:
            self._newest = _reader(output.sampled_token_ids, list(batch.req_ids))
        return output

    def _allowed(self, watched: _Watched | None, request: Any) -> TokenSet | None:
        if watched is None or watched.request.allowed is None or (number := _number_drawn(request)) is None:
            return None
        tokens = [*watched.request.begun.tokens, *request.output_token_ids]
        if number > len(request.output_token_ids):  # vLLM schedules a step ahead of the tokens that it has read
            tokens.append(self._newest(request.request_id))
        return watched.request.allowed(tokens)


def _number_drawn(request: Any) -> int | None:
    """Return which of a request's tokens this step draws, or None if it is still computing ones that it has."""
    number = request.num_computed_tokens - request.num_prompt_tokens
    return number if number >= len(request.output_token_ids) else None


def _reader(tokens: Tensor, names: list[str]) -> Callable[[str], int]:
    """Start copying a step's tokens, so that reading them need not wait for the next step too."""
    on_host = tokens.to("cpu", non_blocking=True, copy=True)
    has_arrived = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
    rows = {name: row for row, name in enumerate(names)}

    def read(name: str) -> int:
        if has_arrived is not None:
            has_arrived.synchronize()
        return int(on_host[rows[name], 0])

    return read
