"""Checkpoints that are written beside the next steps, by writers that are slow, fail or are killed."""

import errno
import json
import os
import re
import signal
import sys
import threading
import time
from contextlib import chdir
from operator import length_hint
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from fastragen.config.schema import CheckpointConfig
from fastragen.distributed.world import World
from fastragen.errors import Interrupted, RunError
from fastragen.run import host_memory, saver, tensor_files
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.progress import Progress
from fastragen.run.saver import Saver
from fastragen.trainer import Trainer
from tests.support.helpers import read_lines
from tests.support.jobs import assert_identical, results, run, running
from tests.support.training import train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

_write_file = tensor_files._write_file


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def before_each_file(step, action):
    """Return a writer of files that first calls `action`, in one step's checkpoint."""

    def write(folder, *arguments):
        if folder.name == f"step_{step:06d}.partial":
            action(folder)
        return _write_file(folder, *arguments)

    return write


def fill_the_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def saved(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoints/*"))


def logged_steps(folder):
    return (Path(folder) / "metrics.jsonl").read_text().count("\n")


def stored(path, like):
    """What PyTorch's own reader finds in a checkpoint."""
    tensors = {name: torch.empty_like(tensor) for name, tensor in like.items()}
    dcp.load(tensors, checkpoint_id=path)
    return tensors


@pytest.fixture
def hold(monkeypatch):
    """Hold up one step's checkpoint until the event that this returns is set, and then call `afterwards`."""
    release = threading.Event()

    def start(step, afterwards=lambda _: None):
        held = before_each_file(step, lambda folder: (release.wait(120), afterwards(folder)))
        monkeypatch.setattr(tensor_files, "_write_file", held)
        return release

    yield start
    release.set()


@pytest.fixture
def tensors(monkeypatch):
    """Enough for several files, with tensors that are large, empty, a scalar, transposed and part of another."""
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 2**20)
    large = {f"large_{number}": torch.randn(600, 500) for number in range(5)}
    odd = {"none": torch.empty(0, 3), "step": torch.tensor(3.0), "row": torch.randn(4, 9)[1]}
    return large | odd | {"transposed": torch.randn(700, 900).bfloat16().T}


def make_saver(folder, tensors, planned_memory=0, **settings):
    return Saver(folder, tensors, CheckpointConfig(**settings), World(), planned_memory)


def test_what_is_written_is_the_state_at_the_time_of_the_save(tensors, tmp_path, hold):
    writer, release = make_saver(tmp_path, tensors, keep=1), hold(2)
    writer.save(Progress(1), in_background=False)
    expected = {name: tensor.mul_(2).clone() for name, tensor in tensors.items()}
    writer.save(progress := Progress(2), in_background=True)
    for tensor in tensors.values():
        tensor.zero_()
    progress.add({"step": 3, "val/success": 1, "val/reward": 1})
    until(lambda: len(saved(tmp_path)) == 2)
    assert saved(tmp_path) == ["step_000001", "step_000002.partial"]
    release.set()
    writer.wait()
    assert saved(tmp_path) == ["step_000002"]
    path, found = Checkpoints(tmp_path, World()).newest_sound()
    assert (found["step"], found["history"]) == (2, [])
    torch.testing.assert_close(stored(path, tensors), expected, rtol=0, atol=0)
    checksummed = json.loads((path / "manifest.json").read_text())["crc32"]
    assert len(checksummed) > 5
    assert {*checksummed, "manifest.json"} == {file.name for file in path.iterdir()}


def test_a_save_waits_for_the_one_before(tensors, tmp_path, hold):
    writer = make_saver(tmp_path, tensors)
    threading.Timer(0.2, hold(1).set).start()
    writer.save(Progress(1), in_background=True)
    writer.save(Progress(2), in_background=True)
    assert saved(tmp_path)[0] == "step_000001"
    writer.wait()
    assert saved(tmp_path) == ["step_000001", "step_000002"]


def test_a_task_may_change_the_working_directory_during_a_write(tensors, tmp_path, hold, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer, release = make_saver(Path("run"), tensors), hold(1)
    writer.save(Progress(1), in_background=True)
    with chdir(tmp_path.parent):
        release.set()
        writer.wait()
    assert saved(tmp_path / "run") == ["step_000001"]


def refuse_memory(_):
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


@pytest.mark.parametrize(
    ("free", "planned", "allocate", "reason"),
    [
        (2**23, 0, None, "a snapshot takes 0.0 GiB of host memory"),
        (2**40, 2**41, None, "and 0.0 can be spared"),
        (None, 0, None, "does not say how much memory is free"),
        (2**40, 0, refuse_memory, "the system refused"),
    ],
    ids=["too little is free", "the steps need it", "unknown", "refused"],
)
def test_without_room_for_a_snapshot_the_loop_waits_and_says_so_once(
    tensors, tmp_path, monkeypatch, caplog, free, planned, allocate, reason
):
    monkeypatch.setattr(saver, "free_memory", lambda: free)
    monkeypatch.setattr(tensor_files, "_fresh_pages", allocate)
    writer = make_saver(tmp_path, tensors, planned, keep=1)
    for step in (1, 2):
        writer.save(Progress(step), in_background=True)
        assert saved(tmp_path) == [f"step_{step:06d}"]
    assert caplog.text.count("Training waits while a checkpoint is written") == 1
    assert reason in caplog.text
    torch.testing.assert_close(stored(tmp_path / "checkpoints/step_000002", tensors), tensors, rtol=0, atol=0)


def test_memory_that_a_tasks_processes_took_is_kept_for_them(tensors, tmp_path, monkeypatch, caplog):
    """By the time of a save they have ended, and their memory is free again."""
    readings = iter([2**40, 100])
    monkeypatch.setattr(host_memory, "_INTERVAL", 0.001)
    monkeypatch.setattr(host_memory, "free_memory", lambda: next(readings, 2**40))
    monkeypatch.setattr(saver, "free_memory", lambda: 2**40)
    with (writer := make_saver(tmp_path, tensors)).watching_memory():
        until(lambda: not length_hint(readings))
    writer.save(Progress(1), in_background=True)
    assert saved(tmp_path) == ["step_000001"]
    assert "and 0.0 can be spared" in caplog.text


def test_the_background_can_be_turned_off(tensors, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tensor_files, "_fresh_pages", None)
    make_saver(tmp_path, tensors, background=False).save(Progress(1), in_background=True)
    assert saved(tmp_path) == ["step_000001"]
    assert not caplog.text


def test_an_abandoned_write_is_never_committed(tensors, tmp_path, hold):
    writer, release = make_saver(tmp_path, tensors), hold(1)
    writer.save(Progress(1), in_background=True)
    writer.abandon()
    release.set()
    until(lambda: not any(thread.name.startswith("checkpoint") for thread in threading.enumerate()))
    assert saved(tmp_path) == ["step_000001.partial"]


@pytest.fixture
def named(make_config, tmp_path):
    def make(name, steps=4, every=2):
        return make_config(output_dir=str(tmp_path / name), train={"steps": steps}, checkpoint={"every": every})

    return make


def during_step(step, action):
    """Return a callback that calls `action` after a step's update."""

    def callback(row, _):
        if row["step"] == step:
            action()

    return callback


def test_steps_go_on_beside_a_slow_write_and_its_checkpoint_resumes_exactly(named, tmp_path, hold):
    release, seen = hold(2), []
    look = during_step(4, lambda: (seen.extend(saved(tmp_path / "a")), release.set()))
    rows = Trainer(named("a"), World(), callback=look).run()
    assert "step_000002" not in seen
    assert [row["step"] for row in rows if "time/checkpoint" in row] == [3]
    (tmp_path / "b/checkpoints").mkdir(parents=True)
    for name in ("config.yaml", "checkpoints/step_000002"):
        (tmp_path / "a" / name).rename(tmp_path / "b" / name)
    train(named("b"), resume=True)
    assert_identical(named("a"), named("b"))


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("end", "error", "steps"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), Interrupted, [2, 3]),
        (fail, RunError, [2, 3]),
        (sys.exit, SystemExit, [2, 3]),
    ],
    ids=["a signal", "an error", "an exit"],
)
def test_a_run_that_ends_during_a_write_finishes_it_first(named, tmp_path, hold, end, error, steps):
    release = hold(2)
    callback = during_step(3, lambda: (threading.Timer(0.3, release.set).start(), end()))
    with pytest.raises(error):
        Trainer(named("run"), World(), callback=callback).run()
    assert saved(tmp_path / "run") == [f"step_{step:06d}" for step in steps]


def test_a_failed_write_does_not_hide_the_error_that_ends_the_run(named, tmp_path, hold, caplog):
    release = hold(2, fill_the_disk)
    with pytest.raises(RunError, match="ZeroDivisionError"):
        Trainer(named("run"), World(), callback=during_step(3, lambda: (release.set(), fail()))).run()
    assert re.search("Step 2 could not be saved.*No space left", caplog.text)
    assert saved(tmp_path / "run") == []


def test_a_failed_write_ends_the_run_before_the_next_is_due(named, tmp_path, hold):
    release = hold(4, fill_the_disk)

    def let_it_fail():
        release.set()
        until(lambda: not any(thread.name.startswith("checkpoint") for thread in threading.enumerate()))

    with pytest.raises(RunError, match=r"Could not save .*step_000004 .*No space left.*step_000002 is intact"):
        Trainer(named("run", 8), World(), callback=during_step(5, let_it_fail)).run()
    assert saved(tmp_path / "run") == ["step_000002"]
    assert logged_steps(tmp_path / "run") == 5


def delay_the_last_rank_and_then_fill_its_disk():
    """Its part of step 2 is written only after step 3, so the two threads' messages are in flight together."""
    if os.environ["RANK"] == "1":
        slow = before_each_file(2, lambda folder: until(lambda: logged_steps(folder.parents[1]) >= 3))
        failing = before_each_file(4, fill_the_disk)
        tensor_files._write_file = lambda folder, *rest: (slow if "2" in folder.name else failing)(folder, *rest)


def test_ranks_train_beside_a_slow_write_and_all_stop_when_one_fails(named, tmp_path):
    output = run(named("run", 6), ranks=2, prepare=delay_the_last_rank_and_then_fill_its_disk, status=1)
    assert re.search(r"Could not save .*step_000004 .*No space left.*step_000002 is intact", output)
    assert "Traceback" not in output
    assert "Another rank has died" not in output
    assert saved(tmp_path / "run") == ["step_000002"]
    checkpoints = Checkpoints(tmp_path / "run", World())
    assert checkpoints.fault(checkpoints.existing()[0]) is None


def starve_the_last_rank():
    if os.environ["RANK"] == "1":
        saver.free_memory = lambda: 0


@pytest.mark.slow
def test_if_one_rank_has_no_room_for_a_snapshot_all_wait(named, tmp_path):
    output = run(named("run", 3, every=1), ranks=2, prepare=starve_the_last_rank)
    assert output.count("Training waits while a checkpoint is written") == 1
    assert saved(tmp_path / "run") == ["step_000002", "step_000003"]


def write_many_small_files():
    tensor_files.FILE_BYTES = 4000
    tensor_files._MAPPED_BYTES = 500


@pytest.mark.slow
@pytest.mark.parametrize("shard_size", [1, 2], ids=["replicated", "sharded"])
def test_ranks_write_many_files_that_one_process_reads(make_config, tmp_path, shard_size):
    config = make_config(checkpoint={"every": 1}, parallel={"shard_size": shard_size})
    run(config, ranks=2, prepare=write_many_small_files)
    path, weights = tmp_path / "run/checkpoints/step_000002", results(config)[1]
    assert Checkpoints(tmp_path / "run", World()).fault(path) is None
    assert len(list(path.glob("*.distcp"))) > 10
    expected = {f"model.{name}": weight for name, weight in weights.items()}
    torch.testing.assert_close(stored(path, expected), expected, rtol=0, atol=0)


def hang_in_step_4s_write():
    if os.environ.get("RANK", "1") == "1":
        tensor_files._write_file = before_each_file(4, lambda _: time.sleep(600))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_with_metrics_ahead_of_a_write_the_run_resumes_from_the_checkpoint_before(named, tmp_path, ranks):
    with running(named("killed", 6), ranks=ranks, prepare=hang_in_step_4s_write) as job:
        job.wait_until(lambda: "step 6/" in job.output)
    assert saved(tmp_path / "killed") == ["step_000002", "step_000004.partial"]
    run(named("killed", 6), "--resume", ranks=ranks)
    assert [row["step"] for row in read_lines(tmp_path / "killed/metrics.superseded.jsonl")] == [3, 4, 5, 6]
    run(named("whole", 6), ranks=ranks)
    assert_identical(named("killed"), named("whole"))


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_a_write(named, tmp_path):
    with running(named("run", 10), prepare=hang_in_step_4s_write) as job:
        job.wait_until(lambda: "step  6/" in job.output)
        for _ in range(2):
            os.kill(job.workers()[0], signal.SIGINT)
            time.sleep(0.5)
        assert "Interrupted, without saving" in job.expect(130, timeout=60)
    assert saved(tmp_path / "run") == ["step_000002", "step_000004.partial"]
