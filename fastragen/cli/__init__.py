"""The command line. program.py lists the commands, and each has a file or a folder of its own."""

from fastragen.cli.program import main, run_program

__all__ = ["main", "run_program"]
