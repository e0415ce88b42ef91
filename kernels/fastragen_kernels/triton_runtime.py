"""What every Triton launch needs: its device, and whether Triton is interpreted. Importing this needs Triton."""

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


def on_device_of(tensor: Tensor) -> torch.cuda.device:
    """Make the tensor's device the current one.

    Triton launches on the current device, wherever its arguments are. Index −1 changes nothing.
    """
    return torch.cuda.device(tensor.get_device())
