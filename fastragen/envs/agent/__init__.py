"""The user's own agent as a task."""

from fastragen.envs.agent.task import Agent

__all__ = ["Agent"]
