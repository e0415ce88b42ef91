"""The command line. Each command has a file of its own."""

from fastragen.cli.program import main, run_program

__all__ = ["main", "run_program"]
