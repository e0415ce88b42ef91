"""The ranges in pyproject.toml hold the versions that the tests run on, and no newer minor release."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import fastragen
from fastragen.startup.preflight import VLLM_REQUIREMENT
from tests.support.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["vllm"]]


def pinned(package, file):
    pins = dict(line.split("==") for line in (ROOT / file).read_text().splitlines() if not line.startswith("#"))
    return Version(pins[package])


@pytest.mark.parametrize("package", ["transformers", "vllm"])
def test_a_range_ends_at_the_newest_release_that_is_tested(package):
    (accepted,) = [found.specifier for found in map(Requirement, REQUIREMENTS) if found.name == package]
    newest = pinned(package, "tests/vllm_newest_constraints.txt")
    assert pinned(package, "constraints.txt") in accepted
    assert newest in accepted
    assert f"{newest.major}.{newest.minor + 1}.0" not in accepted
    assert f"{newest.major + 1}.0.0" not in accepted


def test_the_kernels_alone_have_the_trainers_version_and_ranges():
    kernels = tomllib.loads((ROOT / "kernels/pyproject.toml").read_text())["project"]
    assert (kernels["version"], kernels["requires-python"]) == (fastragen.__version__, PROJECT["requires-python"])
    assert kernels["dependencies"] == [own for own in REQUIREMENTS if Requirement(own).name in ("torch", "numpy")]
    assert kernels["name"] not in str(PROJECT)


def test_a_run_asks_for_the_same_vllm_as_the_extra():
    assert PROJECT["optional-dependencies"]["vllm"] == [VLLM_REQUIREMENT]
