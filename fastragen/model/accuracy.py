"""Check a fast path on a device against plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastragen.errors import RunError, first_line

_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # a wrong kernel is far outside these


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def compare(subject: str, run: Callable[[], dict[str, Tensor]], expected: dict[str, Tensor], advice: str) -> None:
    """Raise a RunError that ends in `advice` if `run` fails, or gives other tensors than the `expected` ones."""
    try:
        actual = run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise all sorts
        raise RunError(f"{subject} failed to run on this device: {first_line(error)}\n{advice}") from error
    for name, value in actual.items():
        difference = relative_error(value, expected[name])
        limit = _LIMITS[value.dtype]
        if not difference <= limit:
            raise RunError(
                f"{subject} and PyTorch disagree on the {name}: the relative error is {difference:.1e}, and the "
                f"limit {limit:.0e}.\n{advice}"
            )
