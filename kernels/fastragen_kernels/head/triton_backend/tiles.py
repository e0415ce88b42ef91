"""The head's launch configuration for each chip.

They are fixed, not autotuned: a run gives the same bits every time, and never stops to tune.
"""

from functools import cache
from typing import NamedTuple

import torch

from fastragen_kernels.head.linear import Head


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    descriptors: bool = False  # load through the copy engine of Hopper and later, not through pointers
    precision: str = "tf32x3"  # for fp32: three TF32 products, which is about as exact, on the matrix units


class Tiles(NamedTuple):
    plain: Tile  # 16-bit inputs
    extras: Tile  # the same with a bias, a soft cap or masks, which take registers
    fp32: Tile


_FP32 = Tile(64, 64, 32, 4, 3)
_FP32_HOPPER = _FP32._replace(descriptors=True)
TILES = {
    "sm80": Tiles(Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3), _FP32),
    "sm90": Tiles(Tile(128, 256, 64, 8, 4, True), Tile(128, 128, 64, 8, 4, True), _FP32_HOPPER),
    "sm100": Tiles(Tile(128, 256, 64, 8, 3, True), Tile(128, 128, 64, 8, 4, True), _FP32_HOPPER),
    "sm120": Tiles(Tile(128, 128, 32, 8, 4, True), Tile(128, 128, 32, 8, 4, True), _FP32_HOPPER),
    # AMD's matrix units take fp32 as it is. These also fit the 64 KiB of NVIDIA's chips before Ampere.
    "other": Tiles(Tile(128, 128, 64, 8, 2), Tile(128, 128, 64, 8, 2), Tile(64, 64, 32, 4, 2, precision="ieee")),
}


def tile_for(head: Head) -> Tile:
    tiles = TILES[chip_of(head.weight.device)]
    if head.weight.dtype == torch.float32:
        return tiles.fp32
    return tiles.plain if head.bias is None and head.softcap is None and head.allowed is None else tiles.extras


@cache
def chip_of(device: torch.device) -> str:
    if device.type != "cuda":  # the interpreter
        return "sm90"
    return chip_named(0 if torch.version.hip else torch.cuda.get_device_capability(device)[0])


def chip_named(major: int) -> str:
    """Name a chip, given the major number of NVIDIA's compute capability."""
    return {8: "sm80", 9: "sm90", 10: "sm100"}.get(major, "sm120" if major > 10 else "other")
