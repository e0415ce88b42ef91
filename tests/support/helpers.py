import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def require(package, target):
    """Skip without it, except in CI, where a skip would hide that the test never runs."""
    if find_spec(package) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{package} is not installed; run `make {target}`")


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def vectors(name):
    return read_lines(ROOT / "tests" / "vectors" / f"{name}.jsonl")


def assert_near(actual, expected, relative):
    """The largest error, relative to the largest expected value."""
    assert actual.shape == expected.shape
    if expected.numel():
        error, scale = (actual.double() - expected.double()).abs().max(), expected.double().abs().max()
        assert error <= relative * scale, f"error {error:.3g} on values up to {scale:.3g}"


def take_gradients(model):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    model.zero_grad()
    return gradients


def assert_same_gradients(actual, expected, relative):
    """Parameter by parameter. One whose true gradient is 0, such as a key's bias, holds only rounding noise."""
    assert actual.keys() == expected.keys()
    largest = max(gradient.abs().max() for gradient in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        scale = max(gradient.abs().max(), 1e-2 * largest)
        assert (actual[name] - gradient).abs().max() <= relative * scale, name


def write_rows(folder, rows, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / name)


def start(env, seed=0, split="train"):
    env.reset(seed=seed, options={"split": split})
    return env


def run_on_two_ranks(module, *arguments):
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    subprocess.run([sys.executable, "-m", *launch, "-m", module, *arguments], check=True, timeout=600, cwd=ROOT)
