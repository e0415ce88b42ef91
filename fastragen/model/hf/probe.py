"""Find out what an architecture allows, by trying each fast path on a miniature and comparing with the plain one."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastragen.errors import first_line
from fastragen.model.decoder import Abilities, CacheUse, Decoder, Inputs, check_head
from fastragen.model.hf.anatomy import rope_types, unwrapped
from fastragen.model.hf.cached_batch import CachedBatch, takes_cache
from fastragen.model.hf.fusion import fuse_layers
from fastragen.model.hf.joint_projections import sibling_layers
from fastragen.model.hf.miniature import VOCAB, build_miniature, small_settings
from fastragen_kernels.tree import (
    Options,
    PieceLayout,
    Steps,
    Target,
    Trunk,
    cut,
    forest_of,
    longest_trunk,
    padded_batches,
)

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of the logits' spread: rounding stays far below, and a leak is far above
_FIRST_SCORED = 4  # some rows are not, and the first of each branch is
_BATCHES: dict[CacheUse, list[int]] = {
    "any prompts": [0, 1, 2],
    "prompts of equal length": [0, 2],
    "single prompts": [0],
}
_PROBED: dict[tuple[type, str, str | None], Abilities] = {}

_Computation = Callable[[Decoder], Iterator[tuple[Any, Tensor]]]

_DOWNLOADS = {"tolist", "numpy", "__array__", "cpu"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def decoder_for(model: Any, device: torch.device | None = None) -> Decoder:
    """Wrap a causal LM, and say once what it loses if it cannot share prefixes."""
    check_head(model)
    abilities = abilities_of(model)
    if abilities.obstacle is not None:
        notify_once(_notice(abilities))
    return Decoder(model, abilities, device)


def abilities_of(model: Any) -> Abilities:
    """This looks only at the model's class and config, so it needs no weights, and every rank finds the same."""
    model = unwrapped(model)
    settings = small_settings(model.config)
    experts_implementation = model.config.get_text_config()._experts_implementation
    key = type(model), repr(settings), experts_implementation
    if key not in _PROBED:
        with _apart_from_the_caller():
            _PROBED[key] = _probe(type(model), type(model.config), settings, experts_implementation)
    return _PROBED[key]


def captures_on(abilities: Abilities, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a model with these abilities can be captured on this GPU, with its weights in this dtype."""
    return abilities.can_capture and (not abilities.groups_matmuls or _has_grouped_kernel(device, dtype))


def _probe(
    model_class: type, config_class: type, settings: dict[str, Any], experts_implementation: str | None
) -> Abilities:
    try:
        trial = _Trial(build_miniature(model_class, config_class, settings))
    except Exception as error:  # an architecture may refuse its new sizes in any way
        # What is left is what every causal LM promises. The log-prob gap would show a broken cache.
        reason = f"no miniature of this model could be made to test that on ({first_line(error)})"
        return Abilities(reason, can_pad=True, cache="single prompts" if takes_cache(model_class) else None)
    if by_length := {"dynamic", "longrope"} & rope_types(trial.model.config.get_text_config()):
        obstacle: str | None = f"{by_length.pop()} rotary embeddings depend on the length of the whole sequence"
    else:
        trimmed = Abilities(None, trims_last_mlp=True)
        for abilities in (trimmed, Abilities(None)):
            if (obstacle := trial.fault(trial.in_pieces, abilities)) is None:
                decoder = Decoder(trial.model, abilities, torch.device("cpu"))
                judged = _with_capture_judged(decoder, experts_implementation)
                judged = trial.with_joining_judged(trial.in_pieces, judged)
                fuse_layers(trial.model, compiles=False)
                return replace(judged, can_fuse=trial.fault(trial.in_pieces, abilities) is None)
    abilities = Abilities(obstacle, can_pad=True)
    uses = (use for use, members in _BATCHES.items() if not trial.fault(partial(trial.from_cache, members), abilities))
    found = Abilities(obstacle, can_pad=trial.fault(trial.in_a_batch, abilities) is None, cache=next(uses, None))
    as_the_engine = trial.in_a_batch if found.cache is None else partial(trial.from_cache, _BATCHES[found.cache])
    return trial.with_joining_judged(as_the_engine, found)


class _Trial:
    """Three sequences that branch off each other, and their logits when each runs by itself.

    Each method that takes a decoder computes them in another way. It yields rows of `logits`, with their hidden states.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        # The vocabulary may be smaller than a miniature's usual one.
        tokens = (
            np.random.default_rng(0).permutation(np.arange(8, VOCAB - 8)) % model.config.get_text_config().vocab_size
        )
        self.sequences = [tokens[:18], np.r_[tokens[:13], tokens[20:24]], np.r_[tokens[:9], tokens[30:39]]]
        self.targets = [Target(sequence, range(_FIRST_SCORED, len(sequence))) for sequence in self.sequences]
        inputs = (torch.from_numpy(sequence[None, :-1]) for sequence in self.sequences)
        logits = [model(input_ids=ids, use_cache=False).logits[0, _FIRST_SCORED - 1 :] for ids in inputs]
        self.logits = torch.cat(logits)
        self.ends = np.cumsum(list(map(len, logits)))
        if not self.logits.std() > 0:
            raise ValueError("its logits are constant or not finite")

    def fault(self, compute: _Computation, abilities: Abilities) -> str | None:
        """Say what is wrong with a way to compute the logits, if anything is."""
        try:
            decoder = Decoder(self.model, abilities, torch.device("cpu"))
            with decoder.engaged(frozen=abilities.can_join):
                errors = [decoder.logits(hidden) - self.logits[slots] for slots, hidden in compute(decoder)]
        except Exception as error:  # an architecture may fail on another path in any way
            return f"a test of that on a miniature of this model failed ({first_line(error)})"
        if torch.cat(errors).abs().max() <= _TOLERANCE * self.logits.std():
            return None
        return "that changed the results of a miniature of this model, whose tokens must mix in a way of their own"

    def with_joining_judged(self, compute: _Computation, abilities: Abilities) -> Abilities:
        """The columns of a joint product are not contiguous, which an architecture may rely on."""
        joining = replace(abilities, can_join=True)
        return joining if any(sibling_layers(self.model)) and self.fault(compute, joining) is None else abilities

    def in_pieces(self, decoder: Decoder) -> Iterator[tuple[Any, Tensor]]:
        """The first piece is a prefix alone. The second starts on a trunk, and holds all the branches."""
        pieces = cut(forest_of(self.targets), 21)
        trunk = Trunk(longest_trunk(pieces))
        for piece in pieces:
            rows = torch.from_numpy(piece.scores.rows)
            layout = PieceLayout(piece, trunk, decoder.device, "torch")
            inputs = Inputs(torch.from_numpy(piece.tokens), torch.from_numpy(piece.depths))
            hidden = decoder.hidden_states(inputs, layout, rows.unique())
            if len(rows):
                yield piece.scores.slots, hidden[rows]

    def in_a_batch(self, decoder: Decoder) -> Iterator[tuple[Any, Tensor]]:
        (batch,) = padded_batches(forest_of(self.targets, share=False), 100, lambda _: None)
        yield batch.scores.slots, decoder.padded_states(batch.tokens, batch.depths)[batch.scores.rows]

    def from_cache(self, members: list[int], decoder: Decoder) -> Iterator[tuple[Any, Tensor]]:
        """After the prompts the rows change places, and then all leave but two or one."""
        batch = CachedBatch(decoder, [self.sequences[member][:-3].tolist() for member in members])
        yield self.ends[members] - 3, batch.hidden
        everyone = list(range(len(members)))
        for step, rows in ((1, everyone[::-1]), (2, everyone[1:] or everyone)):
            members = [members[row] for row in rows]
            batch.advance(rows, [self.sequences[member][step - 4] for member in members])
            yield self.ends[members] - 3 + step, batch.hidden


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """Leave the caller's random numbers and log alone, and compute in fp32 on the CPU whatever it has set."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _with_capture_judged(decoder: Decoder, experts_implementation: str | None) -> Abilities:
    """Return a miniature's abilities, with whether a pass neither waits for the device nor copies from the host.

    A miniature's experts are a plain loop, which waits. So for this pass they run as the model's own do.
    """
    config = decoder.model.config.get_text_config()
    own = config._experts_implementation
    config._experts_implementation = experts_implementation
    tokens = torch.arange(2)
    try:
        with decoder.engaged(), _Operators() as operators, _Downloads() as downloads:
            decoder.hidden_states(Inputs(tokens, tokens), _Unmixed())
    except Exception:  # an implementation that needs a GPU, or other sizes, cannot be judged here
        return decoder.abilities
    finally:
        config._experts_implementation = own
    can_capture = not (operators.saw_the_host or downloads.saw_the_host)
    return replace(decoder.abilities, can_capture=can_capture, groups_matmuls=operators.saw_grouped_matmul)


class _Unmixed:
    """A layout that computes nothing, so that only the model's own code is watched."""

    def __init__(self) -> None:
        self.recurrence = self

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return query.contiguous()

    def convolve(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return inputs

    def scan(self, layer: nn.Module, steps: Steps) -> Tensor:
        return steps.value


class _Operators(TorchDispatchMode):
    saw_the_host = False
    saw_grouped_matmul = False

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name in _INDEXING:  # only a mask makes these wait, whatever their tags say
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
        # transformers' own operator for grouped matmuls calls `tolist`, out of sight.
        self.saw_the_host |= waits or name in ("lift_fresh", "grouped_mm_fallback")
        self.saw_grouped_matmul |= name == "_grouped_mm"
        return operator(*arguments, **keywords or {})


class _Downloads(TorchFunctionMode):
    """Watches for copies to the host. On a CPU they run no operator."""

    saw_the_host = False

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.saw_the_host |= getattr(function, "__name__", "") in _DOWNLOADS
        return function(*arguments, **keywords or {})


def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch's `grouped_mm` is one kernel. Otherwise it reads the groups' sizes on the host, and loops."""
    return dtype == torch.bfloat16 and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _notice(abilities: Abilities) -> str:
    batches = "padded batches" if abilities.can_pad else "batches of equal lengths"
    if abilities.cache is None:
        decoding = "has no cache that works for it, and computes the whole sequence again for each token"
    else:
        decoding = f"uses transformers' cache, on batches of {abilities.cache}, and computes each turn's history again"
    return (
        f"Prefixes are not shared, because {abilities.obstacle}. Scoring, the update and MI compute every sequence in "
        f"full, in {batches}. The native engine {decoding}."
    )


@cache
def notify_once(message: str) -> None:
    logger.warning(message)
