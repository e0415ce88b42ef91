import gc
import os
import signal
from contextlib import ExitStack
from pathlib import Path

# The suite is the same on every machine: on the CPU, with Triton interpreted. `make gpu-check` is the GPU's suite.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"

import pytest
from hypothesis import Phase, settings

from fastragen.config.schema import Config
from tests.support.servers import Server

# So that a failed assertion in these shows its values, as one in a test does.
pytest.register_assert_rewrite(
    *(f"tests.support.{name}" for name in ("generation", "helpers", "scoring", "training", "tutorial"))
)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")


def pytest_collection():
    """Import torch only here, so that xdist's controller, which collects nothing, starts its workers without it."""
    gc.disable()  # imports make many objects and little garbage
    from tests.support import interpreter

    interpreter.mend()


def pytest_collection_modifyitems(items):
    """Start the quickstart first, since it keeps one worker busy for minutes."""
    items.sort(key=lambda item: item.path.name != "test_end_to_end.py")


def pytest_collection_finish():
    gc.freeze()  # or else every full collection would go through all that torch and transformers have imported
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings would report what is frozen as leaked


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a random Qwen2, whose tied vocabulary is padded past its tokenizer's."""
    from tests.support.synthetic import random_model, save_model

    return save_model(tmp_path_factory.mktemp("model"), random_model(tie_word_embeddings=True, attention_dropout=0.5))


@pytest.fixture
def make_config(tiny_model, tmp_path):
    def make(**changes):
        values = {
            "model": {"name": tiny_model},
            "env": {"name": "tests.support.synthetic:Lottery"},
            "rollout": {"prompts": 3, "group_size": 4, "max_turns": 2, "max_tokens": 6, "think_budget": 4},
            "train": {"steps": 2, "lr": 1e-3},
            "eval": {"every": 0, "episodes": 4},
            "collapse": {"every": 0, "samples": 4},
            "output_dir": str(tmp_path / "run"),
        }
        for key, change in changes.items():
            values[key] = values.get(key, {}) | change if isinstance(change, dict) else change
        return Config.model_validate(values)

    return make


@pytest.fixture
def gpu():
    """The test runs with a simulated H100. This is what it has asked of it so far."""
    from tests.support.simulated.device import simulated_device

    with simulated_device() as activity:
        yield activity


@pytest.fixture
def serve():
    """Start servers on loopback, which are stopped after the test."""
    with ExitStack() as stack:

        def start(respond, port=0):
            server = Server(respond, port)
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture(scope="session")
def data():
    if "FASTRAGEN_TEST_DATA" not in os.environ:
        pytest.skip("set FASTRAGEN_TEST_DATA to a folder with the data sets that CONTRIBUTING.md lists")
    return Path(os.environ["FASTRAGEN_TEST_DATA"])


@pytest.fixture(scope="session")
def topical(tmp_path_factory):
    from tests.support.topical import Topical

    return Topical(tmp_path_factory.mktemp("topical"))


@pytest.fixture
def heeding_hang_ups():
    """Under nohup a run rightly ignores them."""
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, handler)
