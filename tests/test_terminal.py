"""Text stays text on its way to a terminal, and a terminal that has gone costs no work."""

import io
import logging
import os
import pty
import signal
import sys
from functools import partial

import pytest

import fastragen
from fastragen import redaction
from fastragen.cli import program
from fastragen.errors import Interrupted, ModelError, RunError, UserError
from fastragen.evaluation import describe
from fastragen.terminal import outliving_the_terminal, printable
from tests.support.jobs import running
from tests.support.synthetic import Lottery
from tests.support.tiers import exhaustive_case, slow_case

HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e\u2066\u2028\n"
SPELT_OUT = r"\x1b]0;title\x07\x9b2J\r\u202e\u2066\u2028\n"


def test_ordinary_text_of_any_script_is_left_alone():
    text = "tab\there\nשם\u200f 你好 👩\u200d💻 می\u200cشد \\n"
    assert printable(text) == text


@pytest.mark.parametrize("handlers_logger", ["", "fastragen", "fastragen.some.module"])
def test_a_notice_is_one_printable_line_for_any_handler(handlers_logger, monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(logging.getLogger(handlers_logger), "handlers", [logging.StreamHandler(stream)])
    logging.getLogger("fastragen.some.module").warning("100%% of %s", HOSTILE, exc_info=ValueError("\x1b[2J"))
    assert stream.getvalue() == f"100% of {SPELT_OUT}\nValueError: \\x1b[2J\n"


def test_other_loggers_are_left_alone(caplog):
    logging.getLogger("fastragen_of_mine").warning("%s", HOSTILE)
    assert caplog.records[0].args == (HOSTILE,)


@pytest.mark.parametrize("kind", [UserError, RunError, ModelError])
def test_an_errors_message_is_printable(kind):
    assert str(kind(HOSTILE)).endswith(SPELT_OUT.replace(r"\n", "\n"))


def test_an_unexpected_errors_traceback_is_printable_and_has_no_secret(monkeypatch, capsys):
    def fail():
        raise ValueError("hunter2\x1b[2J")

    monkeypatch.setattr(redaction, "_remembered", {"hunter2"})
    monkeypatch.setattr(program, "main", fail)
    monkeypatch.setattr(program, "_exit_despite_leftovers", lambda _: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(logging.getLogger("fastragen"), "propagate", True)
    with pytest.raises(SystemExit, match="1"):
        program.run_program()
    assert capsys.readouterr().err.endswith("ValueError: <secret-left-out>\\x1b[2J\n")


def test_a_rewards_name_takes_one_line_of_an_evaluation():
    summary = {"model": "m", "tasks": 1, "samples": 1, "success": 0, "success_interval": [0, 1], "val/reward": 0}
    text = describe(summary | {"folder": "f", f"val/rewards/{HOSTILE}": 1})
    assert f"rewards/{SPELT_OUT}  1" in text.splitlines()


def closed(open_pair):
    other_end, own_end = open_pair()
    os.close(other_end)
    return own_end


@pytest.mark.parametrize("open_pair", [pty.openpty, os.pipe])
def test_printing_to_what_has_closed_raises_nothing(open_pair, monkeypatch):
    with os.fdopen(closed(open_pair), "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        with outliving_the_terminal():
            print("unflushed")
        assert sys.stdout is stream
        assert os.path.samestat(os.fstat(stream.fileno()), os.stat(os.devnull))  # noqa: PTH116


class Chatty(Lottery):
    """Prints at each reset, and hangs up in its third batch."""

    resets = 0

    def reset(self, *, seed, options):
        print("a reset", flush=True)
        Chatty.resets += 1
        if Chatty.resets == 25:
            signal.raise_signal(signal.SIGHUP)
        return super().reset(seed=seed, options=options)


CHATTY = {"name": "tests.test_terminal:Chatty"}


def lose_the_terminal(open_pair, on_hang_up):
    signal.signal(signal.SIGHUP, on_hang_up)
    own_end = closed(open_pair)
    for descriptor in (1, 2):
        os.dup2(own_end, descriptor)


@pytest.mark.parametrize(
    ("open_pair", "on_hang_up", "status", "step"),
    [
        slow_case(pty.openpty, signal.SIG_DFL, 129, 2),
        exhaustive_case(os.pipe, signal.SIG_DFL, 129, 2),
        slow_case(os.pipe, signal.SIG_IGN, 0, 3),
    ],
    ids=["a terminal", "a pipe", "nohup"],
)
def test_a_hang_up_saves_the_run_unless_it_is_ignored(make_config, tmp_path, open_pair, on_hang_up, status, step):
    config = make_config(env=CHATTY, train={"steps": 3})
    with running(config, prepare=partial(lose_the_terminal, open_pair, on_hang_up)) as job:
        job.expect(status)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == [f"step_{step:06d}"]


@pytest.mark.slow
@pytest.mark.usefixtures("heeding_hang_ups")
def test_a_hang_up_through_the_python_api(make_config, tmp_path, monkeypatch):
    config = make_config(env=CHATTY, train={"steps": 3})
    with os.fdopen(closed(pty.openpty), "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        for call, resets in ((fastragen.train, 0), (fastragen.evaluate, 22)):
            Chatty.resets = resets
            with pytest.raises(Interrupted) as interruption:
                call(config)
            assert interruption.value.signal == signal.SIGHUP
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000002"]
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
