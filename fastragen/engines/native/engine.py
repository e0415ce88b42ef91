"""The built-in engine: continuous batching on a transformers model, with a token-level prefix cache.

transformers' continuous batching shares whole pages only (256 tokens by default, more than many prompts), and has one
random stream for all requests, so that an episode would depend on what it was batched with.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fastragen.engines.native.cache import PrefixCache
from fastragen.engines.native.drafts import SCARCE_ARITHMETIC, SPARE_ARITHMETIC, Drafter, Drafts
from fastragen.engines.native.padded_runner import PaddedRunner
from fastragen.engines.native.passes import Passes
from fastragen.engines.native.sampling import Running
from fastragen.engines.native.sharing_runner import SharingRunner
from fastragen.engines.protocol import Begun, Completion, Reentrant, Request
from fastragen.model.decoder import Decoder
from fastragen.model.hf.anatomy import expert_count
from fastragen.vision.encoder import ImageEncoder

logger = logging.getLogger(__name__)


class NativeEngine:
    def __init__(
        self,
        decoder: Decoder,
        token_budget: int,
        weights: Callable[[], AbstractContextManager] = nullcontext,
        cuda_graphs: bool = False,
        backend: str = "auto",
        encoder: ImageEncoder | None = None,
        drafts: Drafts = 0,
        cache_limit: int = sys.maxsize,
        kept_cache: int | None = None,
    ) -> None:
        """`weights` puts the current weights into the decoder for a while, unless it is the trainer's own.

        The cache holds at most `cache_limit` tokens. Its memory, and the graphs, are given up between rollouts unless
        it has room for no more than `kept_cache`.
        """
        self.decoder = decoder
        self.weights = weights
        self.kept_cache = kept_cache
        self._has_said_it_was_full = False
        self._running: dict[int, Running] = {}
        self.loaded = Reentrant(self._loaded)
        if drafts and (decoder.has_states or not decoder.shares_prefixes):
            if drafts != "auto":
                reason = "has recurrent layers" if decoder.has_states else "cannot share prefixes"
                logger.warning("This model %s, so it cannot take back a wrong draft, and decodes without them.", reason)
            drafts = 0
        is_dense = not expert_count(decoder.model.config.get_text_config())
        self._drafter = Drafter(
            drafts, SPARE_ARITHMETIC if decoder.device.type == "cuda" and is_dense else SCARCE_ARITHMETIC
        )
        self._runner: SharingRunner | PaddedRunner
        self._passes: Passes | None = None
        if decoder.shares_prefixes:
            features = None if encoder is None else encoder.features
            self._passes = Passes(decoder, PrefixCache(cache_limit), token_budget, backend, cuda_graphs, features)
            self._runner = SharingRunner(self._passes, self._drafter)
        else:
            self._runner = PaddedRunner(decoder, token_budget)

    @property
    def tokens_computed(self) -> int:
        return self._runner.tokens_computed

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        passes = self._passes
        try:
            with self.weights(), self.decoder.engaged(frozen=True):
                if passes is not None and passes.graphs is not None:
                    passes.graphs.check_weights()
                yield
        finally:
            if passes is not None and passes.cache.allocated > (self.kept_cache or 0):
                passes.free_memory()

    @contextmanager
    def awake(self) -> Iterator[None]:
        with self.loaded(), torch.no_grad():
            try:
                yield
            finally:
                self._runner.clear()
                self._running.clear()
                self._say_if_the_cache_was_full()

    def _say_if_the_cache_was_full(self) -> None:
        if self._passes is not None and self._passes.cache.has_hit_the_limit and not self._has_said_it_was_full:
            self._has_said_it_was_full = True
            logger.warning(
                "The engine's cache has reached the %s tokens that memory allows, so some episodes waited or were "
                "computed again. The results are right, but a lower rollout.max_active may be faster.",
                f"{self._passes.cache.limit:,}",
            )

    def recall(self, replies: Sequence[list[int]]) -> None:
        self._drafter.earlier_replies = replies

    def submit(self, key: int, request: Request) -> None:
        self._running[key] = Running(key, request)
        self._runner.submit(self._running[key])

    def step(self) -> list[tuple[int, Completion]]:
        finished = self._runner.step()
        for each in finished:
            self._running.pop(each.key, None)
        return [(x.key, Completion(x.tokens, x.logprobs, x.reason, sets=x.sets)) for x in finished if x.reason]

    def unfinished(self) -> dict[int, Begun]:
        return {key: Begun(list(x.tokens), list(x.logprobs), dict(x.sets)) for key, x in self._running.items()}
