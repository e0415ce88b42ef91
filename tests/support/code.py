"""Run submissions to the `code` task, and get the verdict of each test."""

import tempfile
from pathlib import Path

from fastragen.envs.code.judge import judge
from fastragen.envs.code.replies import program_in
from fastragen.envs.code.task import Code
from tests.support.helpers import start, write_rows


def task(folder, row, val=None, **options):
    """Start the task on one row."""
    folder = Path(tempfile.mkdtemp(dir=folder))  # a process reads each file's name only once
    other = val or {"problem": "Other.", "tests": [{"input": "", "output": "1"}]}
    return start(Code(write_rows(folder, [row]), write_rows(folder, [other], "val.jsonl"), **options))


def verdicts(folder, row, code):
    """Return, for each of a row's tests, why the code fails it, or None."""
    env = task(folder, row)
    return judge(env.runner, env.problem, program_in(code, env.problem))
