"""A simulated CUDA device, with real arithmetic on the CPU. `device.py` says what it catches and how to use it."""
