"""Try a grammar in another process first. On some schemas llguidance overflows its stack, or works for minutes."""

import json
import resource
import signal
import subprocess
import sys
from contextlib import suppress

SECONDS = 2.0  # of the processor's time
_LIMITS = {resource.RLIMIT_DATA: 1 << 30, resource.RLIMIT_STACK: 2 << 20}  # the rollout's own stack is larger


class Trials:
    """Starts that process when it is first needed, and again after a grammar has ended it. It ends with this one."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def is_within_limits(self, grammar: str) -> bool:
        # It is put back only once it has answered, so an interrupted trial leaves no answer for the next to read.
        process, self._process = self._process, None
        if process is None or process.poll() is not None:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C does not make a good grammar look bad
            )
            if not _survives(process, 'start: "a"'):
                raise RuntimeError("The process that tries grammars did not start.")
        if is_alive := _survives(process, grammar):
            self._process = process
        return is_alive


def _survives(process: subprocess.Popen[bytes], grammar: str) -> bool:
    assert process.stdin is not None and process.stdout is not None
    with suppress(BrokenPipeError):
        process.stdin.write(json.dumps(grammar).encode() + b"\n")
        process.stdin.flush()
    if not (has_answered := bool(process.stdout.readline())):
        process.communicate()
    return has_answered


def _serve() -> None:
    from llguidance import LLMatcher

    for kind, most in (_LIMITS | {resource.RLIMIT_CORE: 0}).items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        LLMatcher.validate_grammar(json.loads(line))
        print(flush=True)


if __name__ == "__main__":
    _serve()
