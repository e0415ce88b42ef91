"""`shared_logprobs`: prefix sharing inside someone else's training loop.

The whole batch is one forest, and takes one call of the model through all its wrappers. So DDP and FSDP see one
ordinary forward pass on every rank, whatever that rank's batch holds.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastragen.model.hf.anatomy import final_softcap, language_model, logit_scale, overriding, unwrapped
from fastragen.model.hf.attention_layers import attending_through, is_attention
from fastragen.model.hf.probe import abilities_of, notify_once
from fastragen.model.hf.recurrent_layers import mixing_functions, mixing_through
from fastragen.model.scoring import take_rows
from fastragen_kernels import linear_logprobs, logits_logprobs
from fastragen_kernels.devices import upload
from fastragen_kernels.tree import Options, Piece, PieceLayout, Recurrence, Target, Trunk, cut, forest_of, idle_piece

# Where transformers' layers, and PyTorch's `checkpoint_wrapper`, keep the function that checkpoints them.
_CHECKPOINTERS = "_gradient_checkpointing_func", "checkpoint_fn"
_MOST_LOGITS = 2**25  # at a time, from a head that cannot be fused


def shared_logprobs(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    loss_mask: Tensor,
    *,
    temperature: float = 1.0,
    fp32_head: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return the log-probs and entropies of a padded batch, computing each shared prefix once and holding no logits.

    `model` is a transformers causal LM in any wrappers, and is left as it was found. The tensors are [batch, length].
    Both results are fp32 and differentiable. Entry t belongs to `input_ids[:, t]` where `loss_mask` is set, and is 0
    elsewhere. Each row is the sequence of its unmasked tokens, at positions from 0. With `fp32_head`, the logits are
    computed in fp32, also under autocast.
    """
    inner = causal_lm_in(model)
    targets, cells = _targets(input_ids, attention_mask, loss_mask, inner.config.get_text_config().vocab_size)
    if obstacle := obstacle_to_sharing(model):
        notify_once(f"Prefixes are not shared, because {obstacle}. Every row is computed in full, with its logits.")
        layer = inner.get_output_embeddings()
        with overriding(layer, "forward", _forward_in_fp32(layer)) if fp32_head else nullcontext():
            scores = _plain_scores(model, targets, input_ids.device, temperature)
    else:
        forest = forest_of(targets)
        piece = cut(forest, len(forest))[0] if len(forest) else idle_piece()
        head = _Head(inner, piece, temperature, fp32_head, backend)
        scores = _shared_scores(model, piece, head, input_ids.device, backend)
        cells = cells[piece.scores.slots]
    places = upload(cells, scores.device)
    logprobs, entropy = (own.new_zeros(input_ids.numel()).index_copy(0, places, own) for own in scores.unbind(1))
    return logprobs.view(input_ids.shape), entropy.view(input_ids.shape)


def causal_lm_in(model: Any) -> Any:
    inner = unwrapped(model) if isinstance(model, nn.Module) else None
    if inner is None or inner.config.is_encoder_decoder or inner.get_output_embeddings() is None:
        raise TypeError(
            f"model must be a transformers causal LM, not {type(model if inner is None else inner).__name__}"
        )
    return inner


def obstacle_to_sharing(model: Any) -> str | None:
    """Say why a model cannot share prefixes in its present mode, or return None. Every rank finds the same."""
    inner = unwrapped(model)
    wrappers = takewhile(lambda module: module is not inner, model.modules())
    for config in (own for module in (*wrappers, inner) for own in getattr(module, "peft_config", {}).values()):
        if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
            return "its adapter adds tokens to each sequence, or looks for them there"
    if not all(map(_only_shards, inner.get_output_embeddings()._forward_hooks.values())):
        return "its output layer has a hook, which may change the logits"
    for module in language_model(inner).modules():
        if module.training and _drops_attention(module):
            return "its attention has dropout. Set that to 0, or call model.eval()"
        if mixing_functions(module) and any("forward" in vars(part) for part in module.modules()):
            return "a recurrent layer of it is patched or offloaded"
    return abilities_of(model).obstacle


def _only_shards(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(("torch.distributed.", "deepspeed."))


def _drops_attention(module: nn.Module) -> bool:
    """The rate is a number in most attention layers, and an `nn.Dropout` beside others in some."""
    if not is_attention(module):
        return False
    numbers = (value for name, value in vars(module).items() if "dropout" in name and isinstance(value, float))
    return any(numbers) or any(getattr(part, "p", 0) for name, part in module.named_children() if "att" in name)


def _targets(
    input_ids: Tensor, attention_mask: Tensor | None, loss_mask: Tensor, vocab: int
) -> tuple[list[Target], np.ndarray]:
    """Return each row without its padding, and the flat cells of the scored tokens."""
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids must be a tensor of token ids, not {getattr(input_ids, 'dtype', type(input_ids))}")
    if input_ids.ndim != 2:
        raise ValueError(f"input_ids must be [batch, length], not {tuple(input_ids.shape)}")
    ids = input_ids.cpu().long().numpy()
    is_real = np.ones(ids.shape, bool) if attention_mask is None else _mask("attention_mask", attention_mask, ids.shape)
    is_scored = _mask("loss_mask", loss_mask, ids.shape)
    for is_wrong, fault in (
        (is_real & ((ids < 0) | (ids >= vocab)), f"input_ids holds a token outside the vocabulary of {vocab}"),
        (is_scored & ~is_real, "loss_mask is set on padding"),
        (is_scored & (is_real.cumsum(1) == 1), "loss_mask is set on a row's first token, which nothing predicts,"),
    ):
        if is_wrong.any():
            raise ValueError(f"{fault} at {np.argwhere(is_wrong)[0].tolist()}")
    rows = zip(ids, is_real, is_scored, strict=True)
    return [Target(row[real], np.flatnonzero(scored[real])) for row, real, scored in rows], np.flatnonzero(is_scored)


def _mask(name: str, mask: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(mask).__name__}")
    if mask.shape != shape:
        raise ValueError(f"{name} has shape {tuple(mask.shape)}, but input_ids has {shape}")
    mask = mask.cpu()
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name} must hold only 0 and 1")
    return mask.bool().numpy()


def _plain_scores(model: Any, targets: list[Target], device: torch.device, temperature: float) -> Tensor:
    """Pad on the right, where padding changes neither positions nor a recurrent state."""
    longest = max([2, *(len(target.tokens) for target in targets)])
    ids, mask = np.zeros((2, max(len(targets), 1), longest), np.int64)
    labels = np.full_like(ids, -100)
    mask[:, 0] = 1
    for row, target in enumerate(targets):
        ids[row, : len(target.tokens)] = target.tokens
        mask[row, : len(target.tokens)] = 1
        labels[row, np.asarray(target.scored) - 1] = ids[row, target.scored]
    output = model(
        input_ids=upload(ids, device), attention_mask=upload(mask, device), use_cache=False, return_dict=True
    )
    logits = output.logits[:, -longest:]  # an adapter may have put tokens of its own in front
    scores = torch.stack(logits_logprobs(logits, upload(labels, logits.device), temperature), 2)
    return scores.flatten(0, 1).index_select(0, upload(np.flatnonzero(labels >= 0), logits.device))


def _is_plain_linear(layer: Any) -> bool:
    return type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)


def _is_unquantized(weight: Tensor) -> bool:
    """Ask inside the layer's call: until then, FSDP's weight is a subclass too."""
    return type(weight) in (nn.Parameter, Tensor)


def _forward_in_fp32(layer: Any) -> Callable[[Tensor], Tensor]:
    own_forward, is_linear = layer.forward, _is_plain_linear(layer)

    def forward(hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            if is_linear and _is_unquantized(layer.weight):
                bias = None if layer.bias is None else layer.bias.float()
                return nn.functional.linear(hidden.float(), layer.weight.float(), bias)
            if layer.weight.dtype != torch.float32:
                raise ValueError(
                    "fp32_head cannot cast an output layer that has an adapter or a hook. Call .float() on it"
                )
            return own_forward(hidden.float())

    return forward


class _Head:
    """Takes the place of the output layer's `forward`, around which FSDP gathers its weight."""

    def __init__(self, model: Any, piece: Piece, temperature: float, in_fp32: bool, backend: str) -> None:
        config = model.config.get_text_config()
        self.layer = model.get_output_embeddings()
        self._own_forward = _forward_in_fp32(self.layer) if in_fp32 else self.layer.forward
        self._is_linear = _is_plain_linear(self.layer)
        self._scores = piece.scores
        self._scale = logit_scale(config)
        self._temperature = temperature / self._scale
        self._softcap = final_softcap(config)
        self._block = max(_MOST_LOGITS // config.vocab_size, 1)
        self._in_fp32 = in_fp32
        self._backend = backend
        self.scores = torch.empty(0)  # a copy of the result, which nothing else can change

    def forward(self, hidden: Tensor) -> Tensor:
        """Return [1, scored tokens, 2], with each one's log-prob and entropy."""
        rows, labels = (upload(own, hidden.device) for own in (self._scores.rows, self._scores.labels))
        hidden = take_rows(hidden[0], rows)
        with torch.autocast(hidden.device.type, enabled=False) if self._in_fp32 else nullcontext():
            if self._is_linear and _is_unquantized(self.layer.weight):
                scores = self._fused(hidden, labels)
            else:
                blocks = zip(hidden.split(self._block), labels.split(self._block), strict=True)
                scores = torch.cat([checkpoint(self._unfused, *block, use_reentrant=False) for block in blocks])
        self.scores = scores.detach().clone()
        return scores[None]

    def check_logits(self, logits: Tensor, is_finished: bool) -> None:
        """Raise unless these are the scores, or if `is_finished` what the architecture makes of its head's output."""
        expected = self.scores.to(logits.device)
        if is_finished:
            capped = expected if self._softcap is None else torch.tanh(expected / self._softcap) * self._softcap
            expected = capped * self._scale
        # Some wrapper may have rounded them to bf16, and another cast them back.
        is_rounded = logits.shape[1:] == expected.shape and torch.equal(logits, logits.bfloat16().to(logits.dtype))
        limits = (2**-6 if is_rounded or logits.element_size() < 4 else 1e-4), 1e-6
        if logits.shape[1:] != expected.shape or not torch.allclose(logits[0].float(), expected, *limits, True):
            raise ValueError(
                "A wrapper, a hook or a patch changes this model's logits, which shared_logprobs never computes. "
                "Remove it. To divide the logits, pass `temperature`"
            )

    def _fused(self, hidden: Tensor, labels: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        if self._in_fp32:
            hidden, weight = hidden.float(), weight.float()
        results = linear_logprobs(hidden, weight, labels, bias, self._temperature, self._softcap, backend=self._backend)
        return torch.stack(results, 1)

    def _unfused(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Call a head that has an adapter, or is quantized or offloaded, on a few rows."""
        logits = self._own_forward(hidden)
        if self._softcap is not None:
            logits = torch.tanh(logits.float() / self._softcap) * self._softcap
        return torch.stack(logits_logprobs(logits, labels.to(logits.device), self._temperature), 1)


def _shared_scores(model: Any, piece: Piece, head: _Head, device: torch.device, backend: str) -> Tensor:
    inner = unwrapped(model)
    sharing = _Sharing(inner, piece, device, backend)
    own_forward = inner.forward
    from_the_head: list[Tensor] = []

    def forward(*arguments: Any, **keywords: Any) -> Any:
        """DDP and FSDP follow the graph from the model's output, so the scores leave as its logits."""
        output = own_forward(*arguments, **keywords)
        head.check_logits(output.logits, is_finished=True)
        output.logits = from_the_head.pop()
        return output

    with ExitStack() as stack:
        stack.enter_context(sharing.engaged(inner))
        stack.enter_context(overriding(inner, "forward", forward))
        stack.enter_context(overriding(head.layer, "forward", head.forward))
        stack.enter_context(head.layer.register_forward_hook(lambda _, __, output: from_the_head.append(output)))
        for module in inner.modules():
            for name in filter(vars(module).__contains__, _CHECKPOINTERS):
                stack.enter_context(overriding(module, name, partial(sharing.checkpoint, module, vars(module)[name])))
            if is_attention(module):
                stack.enter_context(module.register_forward_hook(sharing.check_that_it_shared))
        inputs = {"input_ids": upload(piece.tokens[None], device), "position_ids": upload(piece.depths[None], device)}
        returned = model(**inputs, use_cache=False, return_dict=True).logits
    head.check_logits(returned, is_finished=False)
    # FSDP may have rounded what was returned, so that gives only the gradient.
    through = returned[0].float().nan_to_num(neginf=0)
    return head.scores.to(through.device) + (through - through.detach())


class _Sharing:
    """Sends a model's layers through one forest: now, and when a backward pass runs checkpointed ones again."""

    def __init__(self, model: Any, piece: Piece, device: torch.device, backend: str) -> None:
        self._model = model
        self._device = device
        self._layout_on = cache(partial(PieceLayout, piece, Trunk(0), backend=backend))  # layers may be on several
        self._attended: set[nn.Module] = set()
        self._autograd_at_first = _autograd_state()
        self._open_checkpoints = 0

    @contextmanager
    def engaged(self, part: nn.Module) -> Iterator[None]:
        # A compiled module would trace the planning, and compile again for every forest.
        with (
            torch.compiler.set_stance("force_eager"),
            attending_through(self._model, lambda: self, part),
            mixing_through(part, lambda: self.recurrence),
        ):
            yield

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        self._check_checkpointing()
        self._attended.add(layer)
        return self._layout_on(query.device).attend(layer, query, key, value, options)

    @property
    def recurrence(self) -> Recurrence:
        self._check_checkpointing()
        return self._layout_on(self._device).recurrence

    def check_that_it_shared(self, layer: nn.Module, *_: Any) -> None:
        if layer not in self._attended:
            raise ValueError(
                f"A {type(layer).__name__} of this model is patched to compute attention by itself, so the rows would "
                "see each other. Remove the patch"
            )

    def checkpoint(
        self, module: nn.Module, original: Callable[..., Any], run: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        def run_engaged(*arguments: Any, **keywords: Any) -> Any:
            self._open_checkpoints += 1
            try:
                with self.engaged(module):
                    return run(*arguments, **keywords)
            finally:
                self._open_checkpoints -= 1

        return original(run_engaged, *arguments, **keywords)

    def _check_checkpointing(self) -> None:
        wants_gradients, _ = self._autograd_at_first
        if wants_gradients and not self._open_checkpoints and _autograd_state() != self._autograd_at_first:
            raise ValueError(
                "This model is checkpointed in a way that shared_logprobs cannot follow into the backward pass. Use "
                "model.gradient_checkpointing_enable(), or PyTorch's checkpoint_wrapper on its layers"
            )


def _autograd_state() -> tuple[bool, Any]:
    """Return what a checkpoint changes: a reentrant one turns gradients off, and any other takes what is saved."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch.is_grad_enabled(), hooks if hooks and hooks[0].__module__ == checkpoint.__module__ else None
