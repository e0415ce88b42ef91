"""Write a Python function or program, which hidden tests then run."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from fastragen.config.schema import Count, Integer, Name
from fastragen.data.images.cells import refuse_images
from fastragen.data.tables import Table
from fastragen.envs.code.judge import judge
from fastragen.envs.code.problems import Problem, long_integers, read_problems
from fastragen.envs.code.replies import LONGEST_CODE, program_in
from fastragen.envs.code.sandbox import Kind, Sandbox
from fastragen.envs.task.data import DataTask, shared

INSTRUCTION = (
    "Solve the problem in Python 3, with the standard library only. Your answer is the complete code, and nothing else."
)


@dataclass
class Code(DataTask[Problem]):
    """Write a program. The reward is the share of tests passed, and a later attempt earns what it adds to the best."""

    max_actions = 1
    blocking = True
    needs_history = True

    sandbox: Kind = "bubblewrap"
    time_limit: Count = 6
    memory_mb: Annotated[Integer, Field(ge=64, le=2**20)] = 1024
    max_tests: Count = 15
    question_column: Name | None = None
    tests_column: Name | None = None
    image_column: Literal[False] | None = None

    def __post_init__(self) -> None:
        self.runner = Sandbox(self.sandbox, self.time_limit, self.memory_mb)
        shared(repr(self.runner), self.runner.verify)
        super().__post_init__()

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.problem = self.draw(seed, options)
        self.best = 0.0
        return self.problem.question, {"instruction": INSTRUCTION}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        code = program_in(action, self.problem)
        if len(code) > LONGEST_CODE:
            return f"The code must have at most {LONGEST_CODE:,} characters.", 0.0, False, False, {"success": False}
        results = judge(self.runner, self.problem, code)
        failures = [failure for failure in results if failure is not None]
        passed = len(results) - len(failures)
        gain = max(passed / len(results) - self.best, 0.0)
        self.best += gain
        if not failures:
            return "All tests passed.", gain, True, False, {"success": True}
        feedback = f"{passed} of {len(results)} tests passed. The first failure: {failures[0]}\nTry again."
        return feedback, gain, False, False, {"success": False}

    def read(self, table: Table) -> list[Problem]:
        problems = read_problems(table, self.question_column, self.tests_column, self.max_tests)
        refuse_images(table, self.image_column, (problem.question for problem in problems))
        return problems

    def _load(self) -> Any:
        with long_integers():
            return super()._load()
