"""The counter behind bench/counts.py, on work whose counts are plain to see."""

import numpy as np
import torch

from fastragen_kernels.devices import upload
from tests.support.counting import Counter


def test_launches_bytes_and_peak():
    with Counter() as counter:
        rows, weight = torch.empty(1000, 512, dtype=torch.bfloat16), torch.empty(512, dtype=torch.bfloat16)
        index = torch.arange(10)
        with counter.counting() as before:
            pass
        with counter.counting() as tally:
            scaled = (rows * weight).view(-1, 512)
            product = scaled.T @ rows
            rows.index_select(0, index)
    assert product.shape == (512, 512)
    assert tally.launches == 3
    assert tally.bytes == (2 * rows.nbytes + weight.nbytes) + (2 * 10 * 1024 + index.nbytes)
    assert tally.peak - before.peak == rows.nbytes + product.nbytes + 10 * 1024


def test_what_waits_for_the_device():
    cpu, values = torch.device("cpu"), torch.ones(3)
    waiting = [
        values.tolist,
        lambda: bool(values.any()),
        lambda: values[values > 0],
        lambda: values[[0, 2]],
        lambda: values.new_tensor([1.0]),
        lambda: torch.from_numpy(np.ones(3)).to(cpu),
    ]
    with Counter() as counter:
        for function in [*waiting, lambda: upload(np.ones(3), cpu) * values]:
            counter.tally.syncs = 0
            function()
            assert counter.tally.syncs == (function in waiting)
