"""Exit even if a task has left a thread or a process running, which Python would wait for without end."""

import atexit
import multiprocessing
import os
import sys
import threading

from fastragen.terminal import one_line, outliving_the_terminal

_PATIENCE = 3.0  # seconds that they have to finish


def exit_despite_leftovers(status: int) -> None:
    """Return at once. If the program is still waiting for them a little later, end it with `status`."""
    timer = threading.Timer(_PATIENCE, _stop_waiting, [status])
    timer.daemon = True
    timer.start()


@outliving_the_terminal()
def _stop_waiting(status: int) -> None:
    processes = [child for child in multiprocessing.active_children() if not child.daemon]
    threads = [thread for thread in threading.enumerate() if not thread.daemon and thread != threading.main_thread()]
    if not processes and not threads:
        return
    names = [leftover.name for leftover in processes] + [leftover.name for leftover in threads]
    print(f"note: Exiting without waiting for what is still running: {one_line(', '.join(names))}.", file=sys.stderr)
    for process in processes:
        process.kill()
    if threads:
        atexit._run_exitfuncs()  # a task may clean up in these, and os._exit skips them
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
