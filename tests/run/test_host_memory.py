"""Free memory, on made-up copies of the kernel's files and on the real ones."""

import resource

import psutil
import pytest

from fastragen.run import host_memory
from fastragen.run.host_memory import expected_growth, free_memory

GIB = 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: {200 << 20} kB\nMemFree: 5 kB\nMemAvailable:   {100 << 20} kB\n"}


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path / "cgroup")

    def show(files):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{contents}\n")

    return show


CASES = {
    "no limit": (100, {"proc/self/cgroup": "0::/", "cgroup/memory.max": "max", "cgroup/memory.current": GIB}),
    "cached files are free, and shared memory is not": (
        64 - 60 + 30,
        {
            "proc/self/cgroup": "0::/",
            "cgroup/memory.max": 64 * GIB,
            "cgroup/memory.current": 60 * GIB,
            "cgroup/memory.stat": f"file {38 * GIB}\nshmem {8 * GIB}\nactive_file {10 * GIB}\ninactive_file {20 * GIB}",
        },
    ),
    "a job's limit above the step's group": (
        32 - 20,
        {
            "proc/self/cgroup": "0::/job/step",
            "cgroup/job/step/memory.max": "max",
            "cgroup/job/step/memory.current": GIB,
            "cgroup/job/memory.max": 48 * GIB,
            "cgroup/job/memory.high": 32 * GIB,
            "cgroup/job/memory.current": 20 * GIB,
        },
    ),
    "version 1, in a container that sees its group at the root": (
        16 - 10 + 3,
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
            "cgroup/memory/memory.limit_in_bytes": 16 * GIB,
            "cgroup/memory/memory.usage_in_bytes": 10 * GIB,
            "cgroup/memory/memory.stat": f"inactive_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {2 * GIB}",
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(kernel, case):
    gib, files = CASES[case]
    kernel(MEMINFO | files)
    assert free_memory() == gib * GIB


def test_a_limit_on_the_address_space_counts(kernel, monkeypatch):
    kernel(MEMINFO | {"proc/self/status": f"VmSize:\t{5 << 20} kB"})
    limits = {resource.RLIMIT_AS: (8 * GIB, 9 * GIB), resource.RLIMIT_DATA: (resource.RLIM_INFINITY,) * 2}
    monkeypatch.setattr(resource, "getrlimit", limits.get)
    assert free_memory() == 3 * GIB


def test_a_system_without_these_files_gives_no_figure(kernel):
    assert free_memory() is None


def test_growth_is_up_to_the_peak_so_far_or_the_plan(kernel):
    kernel({"proc/self/status": f"Name:\tpython\nVmHWM:\t{9 << 20} kB\nVmRSS:\t{4 << 20} kB"})
    assert [expected_growth(planned * GIB) for planned in (0, 6, 12)] == [5 * GIB, 5 * GIB, 8 * GIB]


def test_the_real_figures_agree_with_psutils():
    assert 0 < free_memory() < psutil.virtual_memory().total
    assert 1000 * GIB - expected_growth(1000 * GIB) == pytest.approx(psutil.Process().memory_info().rss, rel=0.05)
