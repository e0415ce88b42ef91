"""Score forests of token sequences: prefix-shared forward passes, then the fused head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastragen.distributed.world import World
from fastragen.episode import TokenSet
from fastragen.errors import UserError
from fastragen.model.costs import Costs
from fastragen.model.decoder import Decoder, Inputs
from fastragen.model.hf.anatomy import decoder_layers
from fastragen.model.hf.probe import decoder_for
from fastragen.model.ranks import Prices, prices_of, rounds_in_lockstep, share_of
from fastragen.model.token_sets import masks_for
from fastragen.vision.encoder import FeatureGradients, ImageEncoder
from fastragen.vision.inputs import Features, inputs_of, lags_of
from fastragen_kernels import Teacher, cross_scores, linear_logprobs, linear_loss
from fastragen_kernels.devices import upload
from fastragen_kernels.tree import (
    Forest,
    Indices,
    Load,
    Piece,
    PieceLayout,
    Round,
    Target,
    Trunk,
    backward_rounds,
    crossed_forest,
    cut,
    fill_counts,
    forest_of,
    forward_rounds,
    in_step,
    longest_trunk,
    padded_batches,
)

if TYPE_CHECKING:
    from fastragen.model.sharding import ShardedModel

Result = TypeVar("Result")

NO_IMAGES_FOR_A_TEACHER = (
    "A teacher cannot be shown images, as its encoder would cut them into other patches than the student's. Remove "
    "teacher.name, or the images."
)


@dataclass(frozen=True)
class RestrictedTarget(Target):
    """A target whose tokens are scored under the sets that they were drawn from. None is the whole vocabulary."""

    sets: Sequence[TokenSet | None]


@dataclass(frozen=True)
class HeadInputs:
    """The scored tokens of one pass. A token's slot says where its result goes: see `forest_of`."""

    slots: Tensor
    hidden: Tensor
    labels: Tensor
    weight: Tensor
    bias: Tensor | None
    temperature: float
    softcap: float | None
    backend: str
    teachers: Sequence[Teacher] = ()  # what the frozen models beside this one made of the same tokens
    sets: Sequence[TokenSet | None] = ()  # for each token, if any is restricted

    def logprobs_and_entropy(self) -> tuple[Tensor, Tensor]:
        return linear_logprobs(self.hidden, self.weight, self.labels, **self._options, allowed=self._masks())

    def loss(self, token_loss: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        """Return the sum of `token_loss(*values, slots)`, and the detached values, which are those of `linear_loss`."""
        options: dict[str, Any] = self._options | {"teachers": self.teachers, "allowed": self._masks()}
        return linear_loss(self.hidden, self.weight, self.labels, token_loss, [self.slots], **options)

    def as_teacher(self, divergence: str, vocab: int) -> Teacher:
        """Return these as a teacher for a student with `vocab` tokens."""
        bias = None if self.bias is None else self.bias[:vocab]
        return Teacher(self.hidden, self.weight[:vocab], divergence, bias, self.temperature, self.softcap)

    def cross_scores(self, shape: tuple[int, int]) -> Tensor:
        """A matrix in which each token's log-prob is added to the flat cell that is its slot."""
        return cross_scores(self.hidden, self.weight, self.labels, self.slots, shape, **self._options)

    def _masks(self) -> Tensor | None:
        return masks_for(self.sets, len(self.weight), self.hidden.device)

    @property
    def _options(self) -> dict[str, Any]:
        return {"bias": self.bias, "temperature": self.temperature, "softcap": self.softcap, "backend": self.backend}


Head = Callable[[HeadInputs], Result]


class Recomputation:
    """Wraps a model's layers. transformers' own switch works in training mode only, which also turns dropout on."""

    def __init__(self, model: Any, is_needed: Callable[[Load], bool]) -> None:
        self._is_needed = is_needed
        self._is_on = False
        for layer in decoder_layers(model):
            layer.forward = partial(self._forward, layer.forward)

    def prepare(self, load: Load) -> None:
        """Decide for the next pass. Ranks may decide differently, as recomputing makes no collective."""
        self._is_on = self._is_needed(load)

    def _forward(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_on and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)
        return forward(*arguments, **keywords)


class Frozen(NamedTuple):
    """A model that the policy is compared with: the reference, or a teacher."""

    scorer: "Scorer"
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # for each pass, if it has the policy's weights
    divergence: str = "reverse"

    def logprobs(self, targets: Sequence[Target]) -> Tensor:
        with self.setting():
            return self.scorer.logprobs(targets)


class Scorer:
    """Runs one model over targets, in passes of at most `token_budget` tokens.

    With a sharded model, every rank makes the same calls with the same targets, and computes its part of them.
    """

    def __init__(
        self,
        decoder: Decoder,
        token_budget: int,
        temperature: float = 1.0,
        backend: str = "auto",
        shards: "ShardedModel | None" = None,
        recomputation: Recomputation | None = None,
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.decoder = decoder
        self.encoder = encoder
        self.shards = shards
        self.recomputation = recomputation
        self.world = World() if shards is None else shards.placement.world
        self.token_budget = token_budget
        self.temperature = temperature
        self.backend = backend
        self.costs = Costs()

    def sweep(
        self, targets: Sequence[Target], head: Head[Result], beside: Sequence[Frozen] = ()
    ) -> Iterator[tuple[Tensor, Result]]:
        """Yield the slots of each piece's scored tokens, and what `head` makes of them.

        With gradients on, call backward on each result before asking for the next, even if it has no slots: the
        piece may be a trunk that others have left gradients in. The models `beside` this one go through the same
        pieces, so their hidden states are never held for more than one.
        """
        represented = sum(int(target.scored[-1]) for target in targets if len(target.scored))
        forest = forest_of(targets, self.decoder.shares_prefixes)
        return self._sweep(forest, represented, head, beside, _sets_by_slot(targets))

    def _sweep(
        self,
        forest: Forest,
        represented: int,
        head: Head[Result],
        beside: Sequence[Frozen] = (),
        sets: Sequence[TokenSet | None] = (),
    ) -> Iterator[tuple[Tensor, Result]]:
        own = self._rounds(forest, beside)
        computed = sum(piece.computed + sum(map(len, fills)) for fills, piece in filter(None, own))
        self.costs.count(computed, represented if self.world.is_main else 0)  # the ranks' counts are added up
        rounds = in_step(own, self.world.gather(fill_counts(own)))
        trunk = Trunk(longest_trunk([piece for _, piece in rounds]))
        # All ranks have the same forest, so they agree on whether the encoder takes part.
        encoder = self.encoder if (forest.tokens < 0).any() else None
        features = None if encoder is None else encoder.features
        gradients = None
        if encoder is not None and encoder.is_trained and torch.is_grad_enabled():
            gradients = FeatureGradients(encoder)
            features = gradients.features
        if (forest.tokens < 0).any() and any(other.scorer.encoder is None for other in beside):
            raise UserError(NO_IMAGES_FOR_A_TEACHER)
        trunks = [Trunk(trunk.capacity) for _ in beside]
        scorers = {own.decoder: own for own in (*(other.scorer for other in beside), self)}.values()
        with ExitStack() as stack:
            for scorer in scorers:
                stack.enter_context(scorer.decoder.engaged())
            for number, (fills, piece) in enumerate(rounds, 1):
                teachers = [
                    self._as_teacher(other, Round(fills, piece), own, has_images=encoder is not None)
                    for other, own in zip(beside, trunks, strict=True)
                ]
                self._fill(fills, trunk, features)
                score = partial(self._score, piece, trunk, features, head, teachers, sets)
                yield self._run(score, is_last=number == len(rounds))
            if gradients is not None:
                gradients.backward(self.decoder.model, self._run, self.world)
        for scorer in scorers:
            if scorer.shards is not None:
                scorer.shards.finish()

    @torch.no_grad()
    def _fill(self, fills: list[Piece], trunk: Trunk, features: Features | None) -> None:
        for fill in fills:
            self._run(partial(self._hidden_states, fill, trunk, features), is_last=False)

    def _as_teacher(self, other: Frozen, passes: Round, trunk: Trunk, has_images: bool) -> Teacher:
        """Run a frozen model through one round of this sweep. FSDP leaves its head gathered until the sweep ends."""
        scorer = other.scorer
        features = scorer.encoder.features if has_images and scorer.encoder is not None else None
        # This model may have sampled an id from padding that the other lacks, which then sees its own last id.
        last_id = scorer.decoder.head.out_features - 1
        *fills, piece = (replace(own, tokens=own.tokens.clip(max=last_id)) for own in (*passes.fills, passes.piece))
        if torch.is_grad_enabled():  # the pieces then run last to first, and so have nothing to hand on
            piece = replace(piece, ends=piece.ends.clip(max=len(piece)))
        head = partial(HeadInputs.as_teacher, divergence=other.divergence, vocab=self.decoder.head.out_features)
        with torch.no_grad(), other.setting():
            scorer._fill(fills, trunk, features)
            return scorer._run(partial(scorer._score, piece, trunk, features, head), is_last=False)[1]

    def _rounds(self, forest: Forest, beside: Sequence[Frozen]) -> Sequence[Round | None]:
        """Plan this rank's passes. It waits in a round that is None."""
        world, budget, with_gradients = self.world, self.token_budget, torch.is_grad_enabled()
        if not self.decoder.shares_prefixes:
            share = share_of(forest, self._prices, world.rank, world.size) if world.size > 1 else forest
            decoders = self.decoder, *(other.scorer.decoder for other in beside)
            pieces = padded_batches(share, budget, lambda length: tuple(own.length_kind(length) for own in decoders))
        elif world.size > 1:
            return rounds_in_lockstep(forest, self._prices, budget, with_gradients, world)
        else:
            pieces = cut(forest, budget)
        return backward_rounds(pieces, budget) if with_gradients else forward_rounds(pieces)

    @cached_property
    def _prices(self) -> Prices:
        return prices_of(self.decoder)

    def _run(self, work: Callable[[], Result], is_last: bool) -> Result:
        return work() if self.shards is None else self.shards.run(work, is_last)

    def _hidden_states(self, piece: Piece, trunk: Trunk, features: Features | None) -> Tensor:
        """Run a piece through the layers. Only the rows that are scored are meaningful."""
        device = self.decoder.device
        if self.recomputation is not None and torch.is_grad_enabled():
            self.recomputation.prepare(Load(piece.computed, trunk.capacity))
        if not self.decoder.shares_prefixes:
            return self.decoder.padded_states(piece.tokens, piece.depths)
        layout = PieceLayout(piece, trunk, device, self.backend, self.decoder.flash)
        wanted = upload(np.unique(piece.scores.rows), device)
        if features is None:
            inputs = Inputs(upload(piece.tokens, device), upload(piece.depths, device))
        else:
            inputs = inputs_of(piece.tokens, piece.depths - lags_of(piece), features, device)
        return self.decoder.hidden_states(inputs, layout, wanted)

    def _score(
        self,
        piece: Piece,
        trunk: Trunk,
        features: Features | None,
        head: Head[Result],
        teachers: Sequence[Teacher] = (),
        sets: Sequence[TokenSet | None] = (),
    ) -> tuple[Tensor, Result]:
        device = self.decoder.device
        inputs = HeadInputs(
            slots=upload(piece.scores.slots, device),
            labels=upload(piece.scores.labels, device),
            hidden=take_rows(self._hidden_states(piece, trunk, features), upload(piece.scores.rows, device)),
            weight=self.decoder.head.weight,
            bias=self.decoder.head.bias,
            temperature=self.temperature / self.decoder.logit_scale,
            softcap=self.decoder.softcap,
            backend=self.backend,
            teachers=teachers,
            sets=[sets[slot] for slot in piece.scores.slots.tolist()] if sets else (),
        )
        return inputs.slots, head(inputs)

    @torch.no_grad()
    def collect(
        self, targets: Sequence[Target], head: Head[Tensor], shape: Sequence[int] = (), beside: Sequence[Frozen] = ()
    ) -> Tensor:
        """Return what `head` gives for each scored token, which has this `shape`, without gradients, on every rank."""
        count = sum(len(target.scored) for target in targets)
        result = torch.zeros(count, *shape, dtype=torch.float32, device=self.decoder.device)
        for slots, values in self.sweep(targets, head, beside):
            result[slots] = values
        return self.world.sum(result)

    def logprobs(self, targets: Sequence[Target]) -> Tensor:
        return self.collect(targets, lambda inputs: inputs.logprobs_and_entropy()[0])

    def entropy(self, targets: Sequence[Target]) -> Tensor:
        return self.collect(targets, lambda inputs: inputs.logprobs_and_entropy()[1])

    def logprobs_and_entropy(self, targets: Sequence[Target]) -> tuple[Tensor, Tensor]:
        both = self.collect(targets, lambda inputs: torch.stack(inputs.logprobs_and_entropy(), 1), shape=[2])
        return both[:, 0].clone(), both[:, 1].clone()

    @torch.no_grad()
    def cross_score(self, prompts: Sequence[Indices], reasonings: Sequence[Indices]) -> Tensor:
        """Return each reasoning's log-prob after each prompt. Repeats are scored once, so come out exactly equal."""
        prompts, columns = _distinct(prompts)
        reasonings, rows = _distinct(reasonings)
        shape = len(reasonings), len(prompts)
        forest = crossed_forest(prompts, reasonings, self.decoder.shares_prefixes)
        represented = sum(len(x) + len(z) - 1 for z in reasonings if len(z) for x in prompts)
        matrix = torch.zeros(shape, dtype=torch.float32, device=self.decoder.device)
        for _, part in self._sweep(forest, represented, lambda inputs: inputs.cross_scores(shape)):
            matrix += part
        return self.world.sum(matrix)[rows][:, columns]


def cross_score(
    model: Any,
    prompts: Sequence[Sequence[int]],
    reasonings: Sequence[Sequence[int]],
    *,
    temperature: float = 1.0,
    token_budget: int = 4096,
    backend: str = "auto",
) -> Tensor:
    """The fp32 matrix `[r, p] = log p(reasonings[r] | prompts[p])`, summed over tokens, on the model's device.

    `model` is a transformers causal LM; it runs without dropout or gradients, and is left as it was found. Each prompt
    is computed once. `token_budget` bounds the tokens in one forward pass. An empty reasoning scores 0.
    """
    if isinstance(token_budget, bool) or not isinstance(token_budget, int) or token_budget < 1:
        raise ValueError(f"token_budget must be a positive integer, not {token_budget!r}")
    scorer = Scorer(decoder_for(model), token_budget, temperature, backend)
    vocab = scorer.decoder.head.out_features
    xs = _token_arrays("prompts", prompts, vocab)
    zs = _token_arrays("reasonings", reasonings, vocab)
    if not all(map(len, xs)):
        raise ValueError("every prompt needs at least one token, from which to predict a reasoning's first")
    longest = max(map(len, xs), default=0) + max(map(len, zs), default=0)
    if (limit := context_of(model)) is not None and longest - 1 > limit:
        raise ValueError(f"the longest prompt and reasoning make {longest} tokens, but the model's context is {limit}")
    return scorer.cross_score(xs, zs)


def context_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def take_rows(source: Tensor, rows: Tensor) -> Tensor:
    """Return `source[rows]`. The gradients of a row that is taken many times are summed in fp32."""
    if source.requires_grad and source.element_size() < 4:
        return source.float().index_select(0, rows).to(source.dtype)
    return source.index_select(0, rows)


def _sets_by_slot(targets: Sequence[Target]) -> list[TokenSet | None]:
    """Return the set of each scored token, or nothing if no target has any."""
    if not any(isinstance(target, RestrictedTarget) for target in targets):
        return []
    return [own for t in targets for own in (t.sets if isinstance(t, RestrictedTarget) else [None] * len(t.scored))]


def _token_arrays(name: str, sequences: Sequence[Sequence[int]], vocab: int) -> list[Indices]:
    arrays = []
    for index, sequence in enumerate(sequences):
        array = np.asarray(sequence.cpu() if isinstance(sequence, Tensor) else sequence)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"{name}[{index}] must be a list of token ids, not {sequence!r:.60}")
        if array.size and not 0 <= array.min() <= array.max() < vocab:
            raise ValueError(f"{name}[{index}] holds a token id outside the model's vocabulary of {vocab}")
        arrays.append(array.astype(np.int64))
    return arrays


def _distinct(sequences: Sequence[Indices]) -> tuple[list[Indices], list[int]]:
    """The distinct sequences, and for each sequence its index among them."""
    distinct = {sequence.tobytes(): sequence for sequence in sequences}
    index = {key: i for i, key in enumerate(distinct)}
    return list(distinct.values()), [index[sequence.tobytes()] for sequence in sequences]
