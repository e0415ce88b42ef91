"""An environment of the verifiers library as a task. Only task.py can be imported without that library."""

from fastragen.envs.adapters.verifiers.task import Verifiers

__all__ = ["Verifiers"]
