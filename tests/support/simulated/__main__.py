"""`python -m tests.support.simulated MODULE [ARGUMENTS]` runs a module, with a simulated GPU for each local rank.

Its last line of output holds what it asked of the device, as JSON.
"""

import os
import runpy
import sys

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from tests.support import interpreter
from tests.support.simulated.device import simulated_device

interpreter.mend()
del sys.argv[0]
with simulated_device(int(os.environ.get("LOCAL_WORLD_SIZE", 1))) as activity:
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    finally:
        sys.stdout.write(activity.as_line())
