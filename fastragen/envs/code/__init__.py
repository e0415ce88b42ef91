"""The task `code`, and its sandbox."""

from fastragen.envs.code.task import Code

__all__ = ["Code"]
