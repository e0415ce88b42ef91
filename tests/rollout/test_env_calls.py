"""Waiting for tasks' calls. test_driver.py has their time limits."""

import signal
import threading

from fastragen.distributed.signals import StopRequest
from fastragen.rollout.runtime.time_limits import EnvCalls


def test_a_signal_that_another_thread_receives_ends_the_wait():
    calls, stop = EnvCalls(timeout=20), StopRequest()
    calls.expect("an agent that never ends", is_timed=True)
    with stop.listening(), stop.interrupting(calls.cut_short):
        threading.Timer(0.1, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
        assert calls.collect(wait=True) == []  # and not the time limit's failure
    assert stop.signal == signal.SIGTERM
