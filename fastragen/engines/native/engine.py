"""The built-in engine: continuous batching on a transformers model, with a token-level prefix cache.

transformers' continuous batching shares whole pages only (256 tokens by default, more than many prompts), and has one
random stream for all requests, so that an episode would depend on what it was batched with.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.native.cache import PrefixCache
from fastragen.engines.native.padded_runner import PaddedRunner
from fastragen.engines.native.sampling import Running, sample
from fastragen.engines.native.sharing_runner import SharingRunner
from fastragen.engines.protocol import Completion, Reentrant, Request, Sampling, finish_reason
from fastragen.episode import has_images
from fastragen.errors import RunError
from fastragen.model.decoder import Decoder
from fastragen.model.devices import upload
from fastragen.vision.encoder import ImageEncoder
from fastragen.vision.inputs import lags_along


class NativeEngine:
    def __init__(
        self,
        decoder: Decoder,
        token_budget: int,
        weights: Callable[[], AbstractContextManager] = nullcontext,
        cuda_graphs: bool = False,
        backend: str = "auto",
        encoder: ImageEncoder | None = None,
    ) -> None:
        """`weights` puts the current weights into the decoder for a while, unless it is the trainer's own."""
        self.decoder = decoder
        self.token_budget = token_budget
        self.weights = weights
        self.cuda_graphs = cuda_graphs
        self.backend = backend
        self.encoder = encoder
        self.tokens_computed = 0
        self._running: dict[int, Running] = {}
        self._slots_needed = 0  # by the last rollout's cache
        self.loaded = Reentrant(self._loaded)

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        """The runner's cache and graphs last only as long as these weights."""
        self._runner: SharingRunner | PaddedRunner
        if self.decoder.shares_prefixes:
            cache = PrefixCache(reserve=self._slots_needed)
            features = None if self.encoder is None else self.encoder.features
            self._runner = SharingRunner(
                self.decoder, cache, self.token_budget, self.backend, self.cuda_graphs, features
            )
        else:
            self._runner = PaddedRunner(self.decoder, self.token_budget)
        try:
            with self.weights(), self.decoder.engaged(frozen=True):
                yield
        finally:
            if isinstance(self._runner, SharingRunner):
                self._slots_needed = self._runner.cache.allocated
            del self._runner

    @contextmanager
    def awake(self) -> Iterator[None]:
        with self.loaded(), torch.no_grad():
            try:
                yield
            finally:
                self._running = {}
                self._runner.clear()

    def submit(self, key: int, request: Request) -> None:
        lags = lags_along(np.array(request.prompt)) if has_images(request.prompt) else np.zeros(1, np.int64)
        self._running[key] = Running(request, random.Random(request.seed), list(request.prompt), lags)

    def step(self) -> list[tuple[int, Completion]]:
        if not self._running:
            return []
        sequences, hidden, rows, computed = self._runner.advance(list(self._running.values()))
        self.tokens_computed += computed
        self._sample(sequences, self.decoder.logits(hidden), rows)
        finished = []
        for key, sequence in list(self._running.items()):
            tokens = sequence.tokens[len(sequence.request.prompt) :]
            if tokens and (reason := finish_reason(sequence.request, tokens)):
                self._runner.finish(self._running.pop(key))
                finished.append((key, Completion(tokens, sequence.logprobs, reason)))
        return finished

    def _sample(self, sequences: list[Running], logits: Tensor, rows: list[int]) -> None:
        """Append a token to each sequence, drawn from its row of `logits`."""
        alike: dict[Sampling, list[int]] = defaultdict(list)
        for index, sequence in enumerate(sequences):
            alike[sequence.request.sampling].append(index)
        drawn = []
        for sampling, members in alike.items():
            uniforms = upload(np.array([sequences[i].rng.random() for i in members]), logits.device)
            own = [rows[i] for i in members]
            own_logits = logits if own == list(range(len(logits))) else logits[upload(np.array(own), logits.device)]
            tokens, logprobs = sample(own_logits, uniforms, sampling)
            drawn.append(torch.stack([tokens.double(), logprobs.double()], 1))
        order = [index for members in alike.values() for index in members]
        # This is the only time in a step that the host waits for the device.
        for index, (token, logprob) in zip(order, torch.cat(drawn).tolist(), strict=True):
            if not math.isfinite(logprob):
                raise RunError("The model's logits are not finite. If training has diverged, lower train.lr.")
            sequences[index].tokens.append(int(token))
            sequences[index].logprobs.append(logprob)
