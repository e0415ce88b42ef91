"""A transformers causal LM, seen as a body that yields hidden states and a linear head that the kernels take over."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastragen.errors import UserError
from fastragen.model.cpu_linear import faster_linears
from fastragen.model.hf.anatomy import (
    decoder_layers,
    expert_count,
    final_softcap,
    language_model,
    logit_scale,
    unstretched_length,
)
from fastragen.model.hf.attention_layers import attending_through
from fastragen.model.hf.fusion import reading_columns_in_place
from fastragen.model.hf.joint_projections import joining_projections
from fastragen.model.hf.recurrent_layers import mixing_functions, mixing_through
from fastragen_kernels.devices import has_matrix_units, upload
from fastragen_kernels.tree import Flash, Indices, Layout

# The prompts that transformers' cache can take together.
CacheUse = Literal["any prompts", "prompts of equal length", "single prompts"]


@dataclass(frozen=True)
class Abilities:
    """The fast paths that the probe has found to give an architecture's own results."""

    obstacle: str | None  # why it cannot share prefixes, or None if it can
    can_join: bool = False  # whether it can take Q, K and V, and gate and up, as columns of joint products
    # For a model that shares prefixes:
    trims_last_mlp: bool = False  # whether the last layer's MLP can leave out rows
    can_fuse: bool = False
    can_capture: bool = False  # as a CUDA graph, on some GPU; `captures_on` says on which
    groups_matmuls: bool = False  # whether its experts go through PyTorch's `grouped_mm`
    # For a model that cannot:
    can_pad: bool = False  # whether padding behind a sequence leaves its results as they are
    cache: CacheUse | None = None


class Inputs(NamedTuple):
    """One pass's tokens."""

    ids: Tensor
    positions: Tensor  # [tokens], or [3, tokens] where images have rows and columns
    patch_rows: Tensor | None = None  # ascending
    features: Tensor | None = None  # of those rows, as the encoder gives them


def check_head(model: Any) -> None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if type(head) is not nn.Linear:
        raise TypeError(
            f"model must be a transformers causal LM whose output layer is a plain nn.Linear, but "
            f"{type(model).__name__} has {'none' if head is None else type(head).__name__}"
        )


class Decoder:
    def __init__(self, model: Any, abilities: Abilities, device: torch.device | None = None) -> None:
        """Wrap a causal LM. `device` is where it computes, if its weights rest elsewhere."""
        self.model = model
        self.abilities = abilities
        self.flash: Flash | None = None  # for large rectangles of attention, once it has been checked on this device
        self.head: Any = model.get_output_embeddings()
        self.device: torch.device = device or model.get_input_embeddings().weight.device
        config = model.config.get_text_config()
        self.softcap = final_softcap(config)
        self.logit_scale = logit_scale(config)
        self.shares_prefixes = abilities.obstacle is None
        self.has_states = self.shares_prefixes and any(map(mixing_functions, model.modules()))
        trims = abilities.trims_last_mlp and not expert_count(config)
        self._last_mlp: nn.Module | None = getattr(decoder_layers(model)[-1], "mlp", None) if trims else None
        # These describe the latest pass, whose backward pass may rerun layers.
        self._layout: Layout | None = None
        self._wanted: Tensor | None = None
        self._tokens = 0

    def logits(self, hidden: Tensor) -> Tensor:
        """Return fp32 logits, for the few rows that a sampler needs."""
        weight = self.head.weight
        if has_matrix_units(weight.device) and weight.element_size() == 2:  # rounding would widen the log-prob gap
            logits = torch.mm(hidden.to(weight.dtype), weight.T, out_dtype=torch.float32)
            logits = logits if self.head.bias is None else logits + self.head.bias
        else:
            logits = self.head.forward(hidden).float()  # past the hooks, which expect a whole pass
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    @contextmanager
    def engaged(self, frozen: bool = False) -> Iterator[None]:
        """Turn dropout off and sharing on. A backward pass belongs inside too, as it may rerun layers.

        `frozen` promises that the weights will not change meanwhile, so that they can be joined and repacked.
        """
        training = [m for m in self.model.modules() if m.training]
        try:
            for module in training:
                module.training = False
            with ExitStack() as stack:
                if frozen and self.abilities.can_join:  # first, so that their parts are not repacked as well
                    stack.enter_context(joining_projections(self.model))
                if frozen:
                    stack.enter_context(reading_columns_in_place())
                stack.enter_context(faster_linears(self.model, self.device, frozen))
                if self.shares_prefixes:
                    stack.enter_context(attending_through(self.model, lambda: self.layout))
                if self.has_states:
                    stack.enter_context(mixing_through(self.model, lambda: self.layout.recurrence))
                stack.enter_context(self._skipping_unwanted_rows())
                stack.enter_context(_without_cudnn())
                yield
        finally:
            self._layout = None
            for module in training:
                module.training = True

    @property
    def layout(self) -> Layout:
        """The layout of the latest pass."""
        assert self._layout is not None, "an engaged model runs only through hidden_states"
        return self._layout

    @contextmanager
    def _skipping_unwanted_rows(self) -> Iterator[None]:
        """Run the last layer's MLP on the wanted rows alone, as nothing attends to its output."""

        def narrow(_: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
            return None if self._wanted is None else arguments[0].index_select(1, self._wanted)

        def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor | None:
            if self._wanted is None:
                return None
            return output.new_zeros(1, self._tokens, output.shape[2]).index_copy(1, self._wanted, output)

        if self._last_mlp is None:
            yield
        else:
            with self._last_mlp.register_forward_pre_hook(narrow), self._last_mlp.register_forward_hook(widen):
                yield

    def hidden_states(self, inputs: Inputs, layout: Layout, wanted: Tensor | None = None) -> Tensor:
        """Return the head's input, [tokens, width], for a model that shares prefixes.

        If `wanted` lists some distinct rows, only those are meaningful.
        """
        self._layout = layout
        self._wanted = wanted
        self._tokens = len(inputs.ids)
        positions = inputs.positions.unsqueeze(-2)
        with self._showing_images(inputs):
            hidden, _ = self.forward(input_ids=inputs.ids[None], position_ids=positions, use_cache=False)
        return hidden.squeeze(0)

    @contextmanager
    def _showing_images(self, inputs: Inputs) -> Iterator[None]:
        """Put images' features in by row. The model would go by id, and so mistake a placeholder that it sampled."""
        rows = inputs.patch_rows
        features = inputs.features
        if rows is None or features is None:
            yield
            return

        def put_in(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embeddings = keywords["inputs_embeds"]
            first, *later = features.to(embeddings.dtype).unbind(1)
            changes: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(1, rows, first[None])}
            if later:
                is_patch = torch.zeros_like(inputs.ids, dtype=torch.bool).index_fill(0, rows, True)
                changes |= {"visual_pos_masks": is_patch[None], "deepstack_visual_embeds": later}
            return arguments, keywords | changes

        with language_model(self.model).register_forward_pre_hook(put_in, with_kwargs=True):
            yield

    def padded_states(self, tokens: Indices, depths: Indices) -> Tensor:
        """Return the hidden states for a model that cannot share prefixes.

        The tokens are whole sequences, end to end, which must be of one `length_kind`.
        """
        longest = depths.max() + 1
        cells = ((depths == 0).cumsum() - 1) * longest + depths
        padded = np.zeros((cells[-1] // longest + 1, longest), np.int64)
        padded.flat[cells] = tokens
        hidden, _ = self.forward(input_ids=upload(padded, self.device), use_cache=False)
        return hidden.flatten(0, 1).index_select(0, upload(cells, self.device))

    def length_kind(self, length: int) -> Hashable:
        """Sequences can be padded to each other's length if this is equal for them."""
        return self.is_stretched(length) if self.abilities.can_pad else length

    def is_stretched(self, length: int) -> bool:
        """Whether a sequence is so long that LongRoPE turns all of its tokens by other angles."""
        limit = unstretched_length(self.model.config.get_text_config())
        return limit is not None and length > limit

    def forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Return the head's input and the model's output.

        This goes through the model's own forward, so that wrappers and hooks on it apply, but cuts the head's input
        down to one position or none.
        """
        seen = []

        def intercept(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, :0] if self.shares_prefixes else arguments[0][:, -1:]

        with self.head.register_forward_pre_hook(intercept):
            output = self.model(**inputs, return_dict=True)
        if not self.shares_prefixes and self.head.out_features > 1:  # a critic makes no use of the model's logits
            self._check_logits(seen, output.logits[0])
        return seen[0], output

    @torch.no_grad()
    def _check_logits(self, inputs: list[Tensor], logits: Tensor) -> None:
        """Raise unless the fused head reproduces the model's own logits.

        An architecture may do something to its logits that the kernels know nothing of.
        """
        if len(inputs) == 1 and logits.shape == (1, self.head.out_features):
            exact = self.head.weight.element_size() >= 4 and not torch.is_autocast_enabled(logits.device.type)
            error = (self.logits(inputs[0][0, -1:]) - logits).abs().max()
            if not error > (1e-5 if exact else 2e-2) * logits.abs().max():
                return
        raise UserError(f"{type(self.model).__name__} computes its logits in a way that the fused head cannot follow")


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Turn cuDNN's attention off.

    From Hopper on, PyTorch prefers cuDNN's attention, which builds a plan for each new shape. Ours seldom repeat.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
