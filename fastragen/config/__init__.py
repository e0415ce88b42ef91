"""A run's settings: their schema, how they are read, and which of them conflict."""

from fastragen.config.schema import Config

__all__ = ["Config"]
