"""`fastragen show`, and the console's count of episodes."""

import json
import re

import pytest

from fastragen.cli.program import main
from tests.support.helpers import ROOT, read_lines
from tests.support.synthetic import Lottery
from tests.support.training import train

RUN = ROOT / "tests/release/ba9744c/grpo"


def headings(capsys, *arguments):
    assert main(["show", *map(str, arguments)]) == 0
    return re.findall(r"^── step (\d+), episode (\d+)", capsys.readouterr().out, re.M)


def test_episodes_are_chosen_by_step_group_and_outcome(capsys):
    def expected(file, wanted=lambda _: True):
        found = [(str(e["step"]), str(n)) for n, e in enumerate(read_lines(RUN / file), 1) if wanted(e)]
        assert found
        return found

    first = "rollouts/train_000001.jsonl"
    assert headings(capsys, RUN) == expected("rollouts/train_000002.jsonl")
    assert headings(capsys, RUN, "--step", 1, "--group", 1) == expected(first, lambda e: e["group"] == 1)
    assert headings(capsys, RUN / first, "--outcome", "success") == expected(first, lambda e: e["success"])
    assert headings(capsys, RUN / first, "--outcome", "failure") == expected(first, lambda e: not e["success"])
    assert headings(capsys, RUN, "--split", "val", "--limit", 2) == expected("rollouts/val_000002.jsonl")[:2]
    assert headings(capsys, RUN / "eval/001") == expected("eval/001/episodes.jsonl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([RUN, "--step", 7], "It has those of 1, 2"), ([RUN, "--group", 9], "It has 0, 1, 2"), ([ROOT], "not a run's")],
)
def test_what_is_not_there_is_named(arguments, message, capsys):
    assert main(["show", *map(str, arguments)]) == 2
    assert message in capsys.readouterr().err


class Tricky(Lottery):
    def reset(self, *, seed, options):
        super().reset(seed=seed, options=options)
        return "\x1b[2Jfirst\n── step 9, episode 9", {}


def test_a_tasks_text_cannot_drive_the_terminal_or_pass_for_a_heading(make_config, capsys):
    train(config := make_config(env={"name": "tests.cli.test_show:Tricky"}, train={"steps": 1}))
    capsys.readouterr()
    assert main(["show", config.output_dir, "--limit", "1"]) == 0
    assert capsys.readouterr().out.splitlines()[1:3] == ["  task │ \\x1b[2Jfirst", "       │ ── step 9, episode 9"]


def test_no_name_in_an_episode_can_start_a_line(tmp_path, capsys):
    name = "a\n── step 9, episode 9\r\x9b2J\u202e\u2028"
    episode = read_lines(RUN / "rollouts/train_000001.jsonl")[0]
    episode |= {"task": name, "rewards": {name: 1}, "metrics": {f"{name}.": 2}, "notes": {name: "text"}}
    episode["messages"] = [{"role": name, "content": "text"}] * 2
    episode["turns"][0]["calls"] = [{"name": name, "arguments": {name: 1}, "result": "text", "failure": None}]
    (tmp_path / "episodes.jsonl").write_text(json.dumps(episode) + "\n")
    assert main(["show", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert printed.count(r"a\n── step 9, episode 9\r\x9b2J\u202e\u2028") == printed.count("step 9") == 7


def test_a_terminal_counts_the_episodes_of_a_rollout(make_config, monkeypatch, capsys):
    shown = []
    monkeypatch.setattr("rich.progress.Progress.update", lambda *_, description=None, **__: shown.append(description))
    train(make_config(train={"steps": 1}))
    assert [text for text in shown if text and "episodes" in text] == [f"rollout, {n}/12 episodes" for n in range(13)]
