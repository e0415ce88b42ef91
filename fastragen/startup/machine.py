"""What a run is to fit into: the machine at hand, or one that `fastragen plan` is asked about."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line imports this file before it needs torch
    import torch

    from fastragen.distributed.world import World


GIB = 2**30


@dataclass(frozen=True)
class Machine:
    is_gpu: bool
    ranks: int
    shards: int  # the ranks that one copy of the model is divided among
    memory: int  # of one GPU, or one rank's share of the host's
    available: int  # the same, without what other processes hold
    dtype: "torch.dtype"
    engine: str
    kernels: str
    can_capture: bool = True  # false if this GPU is known not to run the model under a CUDA graph


def device_memory(device: "torch.device", world: "World") -> tuple[int, int]:
    """Return the bytes that a rank's device has, and those of them that this process may use."""
    import torch

    if device.type != "cuda":
        share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // world.local_size
        return share, share
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return total, min(allowed, free + torch.cuda.memory_reserved(device))
