"""Run a step's decoding rows and prefill chunks on the device, and draw its tokens there."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.native.cache import PrefixCache
from fastragen.engines.native.decoding import Decoding, JoinedLayout, KernelLayout, Rows, TorchLayout
from fastragen.engines.native.graphs import DecodeGraphs
from fastragen.engines.native.lanes import Lanes
from fastragen.engines.native.prefill import Chunk, PrefillLayout, Segment, chunks_of
from fastragen.engines.native.sampling import Draws, RestrictedDraws, draw_tokens
from fastragen.model.decoder import Decoder, Inputs
from fastragen.model.hf.layer_sizes import attention_sizes
from fastragen.vision.inputs import Features, inputs_of
from fastragen_kernels.decoding.plan import Tiling, plan_reads
from fastragen_kernels.devices import upload, uses_triton
from fastragen_kernels.tree import Layout


class Passes:
    """Owns what lies on the device: the cache's pools, the table of paths and the graphs."""

    def __init__(
        self,
        decoder: Decoder,
        cache: PrefixCache,
        token_budget: int,
        backend: str,
        cuda_graphs: bool,
        features: Features | None,
    ) -> None:
        self.decoder = decoder
        self.cache = cache
        self._token_budget = token_budget
        self._backend = backend
        self._features = features
        self._has_kernels = cuda_graphs or uses_triton(backend, decoder.device)
        # Layers without a window read the most keys, so the kernel's work is divided to suit them.
        layer = min(attention_sizes(decoder.model), key=lambda layer: layer.is_windowed, default=None)
        self._heads = (1, 1) if layer is None else (layer.heads // layer.key_heads, layer.key_heads)
        self.lanes = Lanes(decoder.device)
        self.graphs = DecodeGraphs(decoder, cache, self.lanes, self._heads) if cuda_graphs else None

    def free_memory(self) -> None:
        if self.graphs is not None:
            self.graphs.forget()
        self.cache.free_pools()
        self.lanes.leave_device()

    def chunks_of(self, segments: list[Segment]) -> list[Chunk]:
        return list(chunks_of(segments, self._token_budget, self.decoder.device)) if segments else []

    def run(
        self,
        decoding: Decoding | None,
        chunks: list[Chunk],
        unwritten: set[int],
        draws: Draws,
        earlier: Tensor | None,
        restricted: RestrictedDraws | None = None,
    ) -> Tensor:
        """Return each draw's token and log-prob. The rows that they name are the decoding's, and then the chunks' last.

        Recurrent layers store their states at those slots of the chunks that are `unwritten`.
        """
        if decoding is None or self.graphs is None:
            hidden = self._hidden_states(decoding, chunks, unwritten)
        elif restricted:  # a graph cannot wait for a grammar, so it ends before the head
            hidden = self.graphs.run(decoding, None, earlier)
            hidden = torch.cat([hidden, self._hidden_states(None, chunks, unwritten)]) if chunks else hidden
        else:
            count = len(decoding.slots)
            drawn = self.graphs.run(decoding, draws[:, :count], earlier)
            if not chunks:
                return drawn
            draws[0, count:] -= count
            return torch.cat([drawn, self.run(None, chunks, unwritten, draws[:, count:], None)])
        return (restricted.draw if restricted else draw_tokens)(self.decoder.logits(hidden), draws, self._has_kernels)

    def _hidden_states(self, decoding: Decoding | None, chunks: list[Chunk], unwritten: set[int]) -> Tensor:
        if chunks:
            joined = [decoding, *[None] * (len(chunks) - 1)]
            return torch.cat([self._prefill(*pair, unwritten) for pair in zip(joined, chunks, strict=True)])
        assert decoding is not None
        rows, layout = self._decoding_layout(decoding)
        # On a CPU this spares a twentieth of the step. A pool that grew inside could not be written outside.
        self.cache.grow_pools()
        with torch.inference_mode() if isinstance(layout, TorchLayout) else nullcontext():
            return self.decoder.hidden_states(Inputs(rows.tokens, rows.positions), layout)

    def _decoding_layout(self, decoding: Decoding) -> tuple[Rows, Layout]:
        device = self.decoder.device
        rows = Rows(*upload(decoding.rows, device))
        if not self._has_kernels:
            return rows, TorchLayout(self.cache, rows, self.lanes.table, decoding.batch)
        tiling = Tiling(len(rows.tokens), *self._heads)
        plan = upload(plan_reads(decoding.batch, tiling), device)
        return rows, KernelLayout(self.cache, rows, self.lanes.on_device(), plan, tiling)

    def _prefill(self, decoding: Decoding | None, chunk: Chunk, unwritten: set[int]) -> Tensor:
        """Run a chunk, behind any decoding rows. Return the hidden states of those, and of the chunk's last rows."""
        layout: Layout = PrefillLayout(self.cache, chunk, unwritten, self._backend, self.decoder.flash)
        tokens, starts, wanted = chunk.tokens, chunk.visibility.query_depths - chunk.lags, chunk.last_rows
        if decoding is not None:
            count = len(decoding.slots)
            layout = JoinedLayout(self._decoding_layout(decoding)[1], layout, count)
            tokens, starts = np.hstack([decoding.rows[:2], [tokens, starts]])
            wanted = np.concatenate([np.arange(count), count + wanted])
        device = self.decoder.device
        if self._features is not None and (tokens < 0).any():
            inputs = inputs_of(tokens, starts, self._features, device)
        else:
            inputs = Inputs(upload(tokens, device), upload(starts, device))
        rows = upload(wanted, device)
        return self.decoder.hidden_states(inputs, layout, rows if len(rows) < len(starts) else None)[rows]
