import json
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from fastragen.errors import UserError
from tests.support.synthetic import Lottery
from tests.support.training import train


def test_tensorboard_holds_the_metrics_across_a_resume(make_config):
    train(make_config(log={"tensorboard": True}, train={"steps": 1}))
    config = make_config(log={"tensorboard": True}, train={"steps": 2})
    rows = train(config, resume=True)
    events = EventAccumulator(f"{config.output_dir}/tensorboard").Reload()
    assert set(events.Tags()["scalars"]) == rows[0].keys() - {"step", "version"}
    logged = [(event.step, event.value) for event in events.Scalars("train/reward")]
    assert logged == [(row["step"], pytest.approx(row["train/reward"])) for row in rows]


class Configured(Lottery):
    def __init__(self, command, token, word):
        super().__init__()


def test_wandb_offline(make_config, monkeypatch, tmp_path):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setattr(sys, "argv", ["fastragen", "train", "config.yaml", "env.token=typed-in-the-shell"])
    env = {"name": Configured, "command": "agent -k a-word-of-a-command", "token": "a-secret", "word": "harmless"}
    rows = train(config := make_config(env=env, log={"wandb": "trial"}))
    wandb.teardown()
    sent = b"".join(path.read_bytes() for path in Path(config.output_dir).glob("wandb/**/*") if path.is_file())
    words = b"harmless", b"typed-in-the-shell", b"a-word-of-a-command", b"a-secret"
    assert [word for word in words if word in sent] == [b"harmless"]
    # Its log is LevelDB's: blocks of 32 KiB, whose fragments each have a checksum, a length and a kind.
    data, position, pending, history = (
        next(Path(config.output_dir).glob("wandb/offline*/*.wandb")).read_bytes(),
        7,
        b"",
        [],
    )
    while position + 7 <= len(data):
        if (left := -position % 2**15) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending, position = pending + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            items, pending = Record.FromString(pending).history.item, b""
            history += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}] * bool(items)
    assert [(row["step"], row["train/loss"]) for row in history] == [(row["step"], row["train/loss"]) for row in rows]


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_a_failing_sink_is_reported_once_and_the_run_goes_on(method, make_config, monkeypatch, caplog):
    monkeypatch.setattr(SummaryWriter, method, lambda *_, **__: 1 / 0)
    assert len(train(make_config(log={"tensorboard": True}))) == 2
    assert caplog.text.count("log.tensorboard failed (ZeroDivisionError") == 1


def test_a_missing_package_is_refused_before_the_run(make_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        train(make_config(log={"wandb": "trial"}))
