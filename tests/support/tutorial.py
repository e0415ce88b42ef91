"""Follow docs/tutorial.md as a reader would, and check what it says that they will see."""

import html
import re
import subprocess
from statistics import fmean

from fastragen.collapse.alarm import FIRST_TURN, signal
from tests.support.helpers import ROOT, read_lines

PAGE = (ROOT / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", PAGE, re.S | re.M)  # each one's language and text


def follow(blocks, clone, work, env):
    """Save the files and run the commands, and return what each block of commands printed.

    Only pip runs in the clone, so that nothing else can import fastragen from there.
    """
    (work / "examples").symlink_to(clone / "examples")
    typed = re.search(r"Type `(.*?)`", PAGE)[1] + "\n"
    printed = {}
    for language, text in blocks:
        if language == "sh":
            printed[text] = ""
            for command in text.splitlines():
                folder = clone if command.startswith("pip ") else work
                streams = {"input": typed, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
                result = subprocess.run(command, shell=True, cwd=folder, env=env, **streams)
                assert result.returncode == 0, f"{command}\n{result.stdout}"
                printed[text] += result.stdout
        elif language:
            (work / text.splitlines()[0].removeprefix("# ")).write_text(text)
    return printed


def assert_output_is_as_shown(blocks, printed):
    """Each line that the page shows was printed by the commands above it, in the same order."""
    for language, text in blocks:
        if language == "sh":
            lines = map(_form, printed[text].splitlines())
        elif not language:
            for line in text.splitlines():
                assert line == "…" or _form(line) in lines, line


def _form(line):
    """Leave out what depends on a CPU's rounding: the numbers, the model's words, and whether a step kept a group."""
    line = line.removeprefix("> ").removesuffix("  (nothing kept, so no update)")
    return re.sub(r" *[+-]?\d[\d.:]*|(?<=model │).*", "#", line)


def assert_only_the_unfiltered_run_collapses(work):
    warm, unfiltered, filtered = (
        read_lines(work / f"runs/{name}/metrics.jsonl") for name in ("warm", "unfiltered", "filtered")
    )
    assert warm[-1]["val/success"] > 0.9

    first, last = _first_and_last(unfiltered)
    assert first["mi"] > 2 and last["mi"] < 0.6
    assert first["signal"] > 0.8 and last["signal"] < 0.3
    assert last["entropy"] > 2 * first["entropy"]
    assert unfiltered[-1]["val/success"] > 0.5
    assert {row["rollout/groups_kept"] for row in unfiltered[1:]} == {16}
    assert _share_naming_the_number(work, "unfiltered", 1) > 0.7
    assert _share_naming_the_number(work, "unfiltered", 60) < 0.3

    first, last = _first_and_last(filtered)
    assert last["mi"] > 1.8 and last["signal"] > 0.7
    assert 0.5 < last["entropy"] / first["entropy"] < 2
    assert not any(row.get("alarm/collapsed") for row in filtered)
    assert 2 < fmean(row["rollout/groups_kept"] for row in filtered[1:]) < 4
    assert _first_and_last(read_lines(work / "runs/repaired/metrics.jsonl"))[1]["mi"] > 1.8
    assert not any(row.get("alarm/warning") for row in [*filtered, *read_lines(work / "runs/quickstart/metrics.jsonl")])
    assert _updates(filtered) < 0.4 * _updates(unfiltered)


def _first_and_last(rows):
    """The means of a run's first three measurements, and of its last three."""
    measured = [row for row in rows if f"{FIRST_TURN}/samples" in row]
    return [
        {
            "mi": fmean(row[f"{FIRST_TURN}/mi_seq_estimate"] for row in part),
            "entropy": fmean(row[f"{FIRST_TURN}/conditional_entropy_est"] for row in part),
            "signal": fmean(signal(row, f"{FIRST_TURN}/") for row in part),
        }
        for part in (measured[:3], measured[-3:])
    ]


def _share_naming_the_number(work, run, step):
    turns = [episode["turns"][0] for episode in read_lines(work / f"runs/{run}/rollouts/train_{step:06}.jsonl")]
    return fmean(turn["observation"].split()[1] in re.findall(r"\d+", turn["reply"]) for turn in turns)


def _updates(rows):
    return sum(row["train/updates"] for row in rows[1:])


def assert_the_reports_are_as_described(work):
    single = (work / "runs/quickstart/report.html").read_text()
    assert {"Success", "Entropy given the prompt", "Mutual information"} <= _headings(single)

    both = (work / "report.html").read_text()
    table = {name: cells for name, *cells in re.findall(r"^\| (.*) \| (.*) \| (.*) \|$", PAGE, re.M)[2:]}
    assert set(table) <= _headings(both)
    summary, differences = re.findall(r"<table.*?</table>", both, re.S)[:2]
    assert re.findall(r">([\w-]+ (?:collapse|reasoning|entropy))<", summary) == table["Regime"]
    assert re.findall(r"<tr><td>(.*?)</td>", differences) == ["filter.strategy"]


def _headings(page):
    return {html.unescape(text) for text in re.findall(r"<(?:h2|h3|th)>(.*?)</", page)}
