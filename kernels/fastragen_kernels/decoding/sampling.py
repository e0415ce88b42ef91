"""Draw tokens from logits in one kernel, each by a random number that it is given. Importing this needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels.triton_runtime import on_device_of

_LARGEST_BLOCK = 2048
_BITS_OF_ONE = tl.constexpr(0x3F800000)  # as integers, the bits of floats from 0 to 1 are in the floats' order


@torch.library.custom_op("fastragen::sample_tokens", mutates_args=())
def sample_tokens(logits: Tensor, draws: Tensor) -> Tensor:
    """Return float64 [draws, 2]: a token, and its log-prob under the distribution that it was drawn from.

    `logits` is fp32 [rows, vocabulary]. `draws` is float64 [5, draws]: a row, or -1 for padding; a number in [0, 1);
    the temperature, or 0 for the likeliest token; top-p; and top-k, or 0. Tokens that tie at a cut-off are all kept.
    Broken logits give a valid token and NaN.
    """
    vocab = logits.shape[1]
    drawn = draws.new_empty(draws.shape[1], 2)
    block = _block_for(vocab)
    blocks = triton.next_power_of_2(triton.cdiv(vocab, block))
    with on_device_of(logits):
        sample_kernel[(len(drawn),)](logits.contiguous(), draws.contiguous(), drawn, vocab, block, blocks, num_warps=16)
    return drawn


@torch.library.custom_op("fastragen::truncate", mutates_args=["logits"])
def truncate(logits: Tensor, settings: Tensor) -> Tensor:
    """Set the logits that top-k and top-p cut off to −inf, and return the other tokens as int32 bit masks.

    `logits` is contiguous. `settings` is [3, rows], like the last three rows of `sample_tokens`'s draws.
    """
    rows, vocab = logits.shape
    masks = logits.new_empty(rows, triton.cdiv(vocab, 32), dtype=torch.int32)
    with on_device_of(logits):
        truncate_kernel[(rows,)](logits, settings.contiguous(), masks, vocab, _block_for(vocab), num_warps=16)
    return masks


def _block_for(vocab: int) -> int:
    return min(_LARGEST_BLOCK, max(32, triton.next_power_of_2(vocab)))


@triton.jit
def _masses(
    logits: tl.tensor,
    start: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A block's probabilities over the likeliest token's. Those under the `floor` are 0, and NaN stays."""
    tokens = start + tl.arange(0, BLOCK)
    masses = tl.exp((tl.load(logits + tokens, tokens < VOCAB, float("-inf")) - peak) / temperature)
    return tl.where(masses < floor, 0.0, masses)


@triton.jit
def _amount_above(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    COUNTS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The mass of the tokens from the `floor` up, or their number."""
    amounts = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        masses = _masses(logits, start, peak, temperature, floor, VOCAB, BLOCK)
        amounts += (masses > 0).to(tl.float32) if COUNTS else masses
    return tl.sum(amounts)


@triton.jit
def _highest_floor(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    wanted: tl.tensor,
    COUNTS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Raise the `floor` as far as leaves the `wanted` amount above it. A bisection takes the place of a sort."""
    low = floor.to(tl.int32, bitcast=True)
    high = tl.full([], _BITS_OF_ONE, tl.int32)
    while low < high:
        middle = high - (high - low) // 2
        amount = _amount_above(logits, peak, temperature, middle.to(tl.float32, bitcast=True), COUNTS, VOCAB, BLOCK)
        low = tl.where(amount >= wanted, middle, low)
        high = tl.where(amount >= wanted, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _cut_off(
    logits: tl.tensor, settings: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The peak, the temperature and the floor that `_masses` takes for this program's draw."""
    settings += tl.program_id(0)
    temperature = tl.load(settings).to(tl.float32)
    top_p = tl.load(settings + tl.num_programs(0)).to(tl.float32)
    top_k = tl.load(settings + 2 * tl.num_programs(0)).to(tl.float32)
    floor = (temperature == 0).to(tl.float32)
    temperature = tl.where(temperature == 0, 1.0, temperature)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(logits + tokens, tokens < VOCAB, float("-inf")))
    peak = tl.max(peaks)
    if top_k > 0:
        floor = _highest_floor(logits, peak, temperature, floor, top_k, True, VOCAB, BLOCK)
    if top_p < 1:
        wanted = top_p * _amount_above(logits, peak, temperature, floor, False, VOCAB, BLOCK)
        floor = _highest_floor(logits, peak, temperature, floor, wanted, False, VOCAB, BLOCK)
    return peak, temperature, floor


@triton.jit
def truncate_kernel(
    logits: tl.tensor, settings: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program takes one row."""
    WORDS: tl.constexpr = (VOCAB + 31) // 32
    logits += tl.program_id(0).to(tl.int64) * VOCAB
    masks += tl.program_id(0).to(tl.int64) * WORDS
    peak, temperature, floor = _cut_off(logits, settings, VOCAB, BLOCK)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        is_kept = (_masses(logits, start, peak, temperature, floor, VOCAB, BLOCK) != 0) & (tokens < VOCAB)
        tl.store(logits + tokens, float("-inf"), (tokens < VOCAB) & (is_kept == 0))
        bits = tl.reshape(is_kept.to(tl.int32) << (tokens % 32), [BLOCK // 32, 32])
        words = start // 32 + tl.arange(0, BLOCK // 32)
        tl.store(masks + words, tl.sum(bits, 1), words < WORDS)


@triton.jit
def _invert(masses: tl.tensor, uniform: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The column that a draw falls in, its mass, and how far into it the draw is, which is again uniform."""
    columns = tl.arange(0, COUNT)
    masses = masses.to(tl.float64)
    cdf = tl.cumsum(masses, 0)
    point = uniform * tl.sum(masses)
    last = tl.max(tl.where(masses > 0, columns, 0))  # for a draw that rounding has put past the end
    column = tl.min(tl.where((cdf > point) & (masses > 0), columns, last))
    mass = tl.sum(tl.where(columns == column, masses, 0.0))
    return column, mass, 1 - (tl.sum(tl.where(columns == column, cdf, 0.0)) - point) / mass


@triton.jit
def sample_kernel(
    logits: tl.tensor,
    draws: tl.tensor,
    drawn: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A program takes one draw. It finds a block of the vocabulary first, and then a token in it."""
    own = tl.program_id(0)
    count = tl.num_programs(0)
    row = tl.load(draws + own).to(tl.int64)
    if row < 0:
        tl.store(drawn + 2 * own + tl.arange(0, 2), 0.0)
        return
    logits += row * VOCAB
    is_greedy = tl.load(draws + 2 * count + own).to(tl.float32) == 0
    uniform = tl.where(is_greedy, 0.0, tl.load(draws + count + own))
    peak, temperature, floor = _cut_off(logits, draws + 2 * count, VOCAB, BLOCK)

    sums = tl.zeros([BLOCKS], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        own_sum = tl.sum(_masses(logits, start, peak, temperature, floor, VOCAB, BLOCK))
        sums = tl.where(tl.arange(0, BLOCKS) * BLOCK == start, own_sum, sums)
    block, _, within = _invert(sums, uniform, BLOCKS)
    column, mass, _ = _invert(_masses(logits, block * BLOCK, peak, temperature, floor, VOCAB, BLOCK), within, BLOCK)
    logprob = tl.log(mass.to(tl.float32) / tl.sum(sums))
    tl.store(drawn + 2 * own, (block * BLOCK + column).to(tl.float64))
    tl.store(drawn + 2 * own + 1, tl.where(is_greedy, logprob - logprob, logprob).to(tl.float64))
