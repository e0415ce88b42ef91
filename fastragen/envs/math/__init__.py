"""The task `math`, and its judge."""

from fastragen.envs.math.task import Math

__all__ = ["Math"]
