"""Carry out a turn's tool calls. A mistake in one is the model's, so it is shown the error and goes on."""

from functools import partial

from fastragen.envs.common.tools import Output, timed_out
from fastragen.episode import ToolCall, Turn
from fastragen.rollout.failures import Failure
from fastragen.rollout.game import Game
from fastragen.rollout.scheduler import Coroutine, Job


def run_calls(game: Game, turn: Turn, is_blocking: bool, is_last_turn: bool) -> Coroutine:
    """Fill in each call's result, and make the results the game's next observation.

    As in TRL, calls whose results the model could never see are not run. A step of the task itself is.
    """
    for call in turn.calls:
        if call.failure is None and call.name not in game.tools:
            call.failure = "unknown"
            call.result = f"Error: there is no tool {call.name!r:.80}. The tools are {', '.join(game.tools)}."
    possible = [call for call in turn.calls if call.failure is None]
    for call in possible:
        call.failure = "not_run"  # until it has been
    possible = [call for call in possible if not is_last_turn or game.tools[call.name].is_a_step]
    concurrent = [call for call in possible if game.tools[call.name].is_concurrent]
    batches = [[call] for call in possible if not game.tools[call.name].is_concurrent]
    for batch in filter(None, [*batches, concurrent]):
        if game.over:
            break
        jobs = [
            Job(partial(game.tools[call.name].run, call.arguments, game.timeout), is_blocking or batch is concurrent)
            for call in batch
        ]
        for call, result in zip(batch, (yield jobs), strict=True):
            if isinstance(result, Failure) and game.tools[call.name].is_a_step:
                return result
            output, call.seconds = _as_output(result, game.timeout) if isinstance(result, Failure) else result
            _record(call, output, game, turn)
    game.observation = [call.as_result() for call in turn.calls]
    return None


def _as_output(failure: Failure, timeout: float) -> tuple[Output, float]:
    """A tool hung, or raised what is not an `Exception`, as by calling `exit()`."""
    if failure.timed_out:
        return timed_out(timeout), timeout
    return Output(f"Error: {failure.cause.splitlines()[-1]}", failed=True), 0.0


def _record(call: ToolCall, output: Output, game: Game, turn: Turn) -> None:
    call.result = output.text
    call.failure = "error" if output.failed else None
    if output.reward is not None:
        turn.rewards.append(output.reward)
    if output.success is not None:
        game.success = output.success
    game.over |= output.ends_episode
