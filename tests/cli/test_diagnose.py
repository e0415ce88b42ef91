import json
import random
import subprocess
import sys
from itertools import product
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pytest
from pyarrow import parquet

from fastragen import collapse_metrics
from fastragen.cli.diagnose.information import tokenize
from fastragen.cli.diagnose.logs import Exchange
from fastragen.cli.program import main
from fastragen.collapse.reasoning import TAGS, split_reasoning
from tests.support.helpers import write_rows
from tests.support.reference import cell_by_cell
from tests.support.synthetic import byte_tokenizer
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import train


def verl_rows(topical, shuffled=False, step=1):
    return [
        {
            "input": topical.tokenizer.decode(topical.prompts[t], skip_special_tokens=True),
            "output": reply,
            "score": r,
            "step": step,
        }
        for t, reply, r in topical.rollouts(shuffled)
    ]


def logged_as(form, topical, folder):
    rows = [(topical.messages[t], {"role": "assistant", "content": reply}, r) for t, reply, r in topical.rollouts()]
    if form == "verl":
        return [write_rows(folder, random.Random(0).sample(verl_rows(topical), 64))]
    if form == "messages":
        return [write_rows(folder, [{"messages": [*asked, said], "reward": r} for asked, said, r in rows])]
    if form == "own fields":
        texts = [(asked, said["content"].replace("</think>", "[/r]"), r) for asked, said, r in rows]
        file = write_rows(folder, [{"q": q, "a": a, "meta": {"r": 2 * r}} for q, a, r in texts])
        return [file, "--prompt", "q", "--reply", "a", "--reward", "meta.r=0.5", "--tags", "<think>", "[/r]"]
    table = [
        {"step": 1, "prompt": asked, "completion": [said], "right": r - 1, "form": 1.0, "advantage": 0.0}
        for asked, said, r in rows
    ]
    parquet.write_table(pa.Table.from_pylist(table), folder / "completions_00001.parquet")
    return [folder]


@pytest.mark.parametrize("form", ["verl", slow_case("messages"), slow_case("own fields"), slow_case("TRL")])
def test_every_format_gives_the_metrics_of_the_true_tokens(form, topical, tmp_path, diagnose):
    result = diagnose(*logged_as(form, topical, tmp_path), "--model", topical.folder)
    reasonings = [topical.tokenizer.encode(text) for text in topical.reasonings]
    scores = cell_by_cell(topical.model, topical.contexts, reasonings)
    expected = collapse_metrics(scores, topical.topics, list(map(len, reasonings)))
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert all(
        low - 1e-4 <= result[key] <= high + 1e-4 for key, (low, high) in result["intervals"].items() if "mi_" in key
    )
    assert (result["verdict"], result["regime"]) == ("healthy", "diverse reasoning")
    assert (result["zero_variance_groups"], result["groups_kept"], result["filter_helps"]) == (6, 2, "likely")
    assert result["reward_variance"] == pytest.approx((1 + 0.25) * 2 / 7 / 8)
    assert len(result["notes"]) == 1
    assert "the model that sampled" in result["notes"][0]


@pytest.mark.slow
def test_shuffled_reasonings_are_collapse_and_the_latest_step_is_the_one_judged(topical, tmp_path, diagnose, capsys):
    write_rows(tmp_path, verl_rows(topical, step=9), "9.jsonl")
    write_rows(tmp_path, verl_rows(topical, shuffled=True, step=10), "10.jsonl")
    result = diagnose(tmp_path, "--model", topical.folder)
    assert (result["verdict"], result["measured_steps"], result["groups"]) == ("collapse", [10], 16)
    assert diagnose(tmp_path, "--model", topical.folder, "--step", 9)["verdict"] == "healthy"
    assert main(["diagnose", str(tmp_path), "--model", topical.folder]) == 0
    assert "Verdict: collapse (" in capsys.readouterr().out


def test_our_own_rollouts_give_the_trainers_metrics(make_config, diagnose, topical):
    config = make_config(train={"steps": 1}, collapse={"every": 1, "samples": 12}, eval={"every": 1})
    row = train(config)[1]
    result = diagnose(config.output_dir, "--model", config.model.name)
    logged = {key.split("/")[1]: value for key, value in row.items() if key.startswith("collapse_first")}
    assert {key: result[key] for key in logged} == pytest.approx(logged, abs=1e-4)
    for key in ("reward_variance", "groups_kept", "variance_spread"):
        assert result[key] == pytest.approx(row[f"rollout/{key}"])
    assert diagnose(config.output_dir, "--model", config.model.name, "--turns", "all")["prompts"] > 3
    assert "cannot be chosen" in diagnose(config.output_dir, "--reward", "success", status=2)
    file = Path(config.output_dir) / "rollouts/train_000001.jsonl"
    file.write_text(file.read_text().replace('"reply": "', '"reply": "other '))
    assert "another tokenizer" in diagnose(file, "--model", topical.folder, status=2)


def test_without_tags_the_whole_reply_counts(topical, tmp_path, diagnose):
    rows = [row | {"output": text} for row, text in zip(verl_rows(topical), topical.reasonings, strict=True)]
    result = diagnose(write_rows(tmp_path, rows), "--model", topical.folder)
    assert (result["samples"], "whole reply" in result["notes"][1]) == (64, True)


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning"),
    [
        ("Go", "<think>up now</think>x", "up now"),
        ("Go<think>\n", "up</think><think>no</think>", "up"),
        ("Go", "\n<think>é is cut of", "é is cut of"),
        ("Go", "<think></think>x", ""),
        ("Go", "<think>a.</think>", "a"),  # ".</" is one token
    ],
)
def test_finding_the_reasoning(prompt, reply, reasoning):
    tokenizer = byte_tokenizer()
    split = split_reasoning([tokenizer.encode(prompt)], [tokenizer.encode(reply)], tokenizer.decode, TAGS)
    assert (tokenizer.decode(split.reasonings[0]), split.tagged) == (reasoning, True)


@pytest.mark.parametrize("reply", ["Cut at `</think>` here.", "Write <think>this</think> first."])
def test_a_reply_that_mentions_the_tags_is_not_split(reply):
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode(reply)
    assert split_reasoning([tokenizer.encode("Go")], [tokens], tokenizer.decode, TAGS) == ([], [tokens], False)


def test_a_cut_off_last_line_is_left_out_but_a_broken_one_elsewhere_is_an_error(topical, tmp_path, diagnose):
    file = Path(write_rows(tmp_path, verl_rows(topical)))
    whole = file.read_text()
    file.write_text(whole[:-20])
    result = diagnose(file)
    assert (result["rollouts"], result["verdict"], "mi_estimate" in result) == (63, "not measured", False)
    assert "line 64" in result["notes"][0]
    file.write_text(whole[:-20] + "\n" + whole)
    assert "line 64, is not valid JSON" in diagnose(file, status=2)


def test_a_missing_reward_is_not_zero(tmp_path, diagnose):
    rows = [{"input": "a", "output": "b", "score": score} for score in (1, None, 1, float("nan"))]
    result = diagnose(write_rows(tmp_path, rows))
    assert (result["reward_mean"], result["reward_variance"], result["missing_rewards"]) == (1, 0, 2)
    assert "line 2" in result["notes"][0]
    assert "--reward names" in diagnose(write_rows(tmp_path, [{"input": "a", "output": "b", "r": 1}]), status=2)
    assert "must be a number" in diagnose(write_rows(tmp_path, [rows[0] | {"score": "0,5"}]), status=2)


def test_too_little_gives_no_verdict(topical, tmp_path, diagnose):
    rows = verl_rows(topical)
    result = diagnose(write_rows(tmp_path, rows[:8]), "--model", topical.folder)
    assert (result["verdict"], "single prompt" in result["notes"][1]) == ("not measured", True)
    assert not result.keys() & {"mi_estimate", "retrieval_accuracy", "variance_spread"}
    result = diagnose(write_rows(tmp_path, rows[::16]), "--model", topical.folder)
    assert (result["verdict"], "reward_variance" in result) == ("inconclusive", False)


def test_weighted_trl_rewards_are_noticed(tmp_path, diagnose):
    rows = [
        {"prompt": "a", "completion": "b", "right": a, "form": b, "advantage": a + 0.1 * b - 0.55}
        for a in (0.0, 1.0)
        for b in (0.0, 1.0)
    ]
    parquet.write_table(pa.Table.from_pylist(rows), file := tmp_path / "completions_00001.parquet")
    assert diagnose(file)["reward_fields"] == ["right", "form"]
    assert "does not give the logged advantages" in diagnose(file)["notes"][0]
    result = diagnose(file, "--reward", "right", "--reward", "form=0.1")
    assert (result["reward_mean"], result["notes"]) == (pytest.approx(0.55), [])
    assert "--reward names" in diagnose(file, "--reward", "right", "--reward", "from", status=2)
    assert "finite" in diagnose(file, "--reward", "right=nan", status=2)


def test_other_numbers_are_not_taken_for_rewards(tmp_path, diagnose):
    rows = [{"prompt": "a", "completion": "b", "seconds": 1.5, "right": right} for right in (1, 0.5)]
    assert "--reward names" in diagnose(write_rows(tmp_path, rows), status=2)


@pytest.mark.parametrize(("field", "value"), [("input", ""), ("input", None), ("output", None)])
def test_an_empty_field_is_named(field, value, tmp_path, diagnose):
    file = write_rows(tmp_path, [{"input": "a", "output": "b", "score": 1} | {field: value}])
    assert f"line 1: '{field}' is empty" in diagnose(file, status=2)


def test_verls_uid_of_a_row_and_a_global_step(tmp_path, diagnose):
    rows = [
        {"input": "a", "output": "b", "score": n * group, "uid": f"{UUID(int=group)}_{n}_0", "global_step": step}
        for step, group, n in product(range(2), repeat=3)
    ]
    result = diagnose(write_rows(tmp_path, rows))
    assert (result["steps"], result["groups"], result["reward_variance"], result["notes"]) == (2, 4, 0.25, [])


def test_a_file_that_is_cut_off_within_a_character(tmp_path, diagnose):
    line = '{"input": "a", "score": 1, "output": "é"}\n'.encode()
    (file := tmp_path / "1.jsonl").write_bytes((line * 3)[:-4])
    result = diagnose(file)
    assert (result["rollouts"], "line 3" in result["notes"][0]) == (2, True)


def test_an_opening_tag_in_both_the_template_and_the_message_counts_once():
    tokenizer = byte_tokenizer()
    prompts, reasonings = tokenize([Exchange("Go<think>", "<think>up</think>x")], tokenizer, TAGS)
    assert (tokenizer.decode(prompts[0]), tokenizer.decode(reasonings[0])) == ("Go<think>", "up")


def test_a_verdict_on_a_minority_says_so(topical, tmp_path, diagnose):
    rows = [row | {"output": "<think></think>"} if n % 4 else row for n, row in enumerate(verl_rows(topical))]
    assert "48 of 64 replies have no" in diagnose(write_rows(tmp_path, rows), "--model", topical.folder)["notes"][1]


PEAK = """
import sys
from fastragen.cli.program import main
main(sys.argv[1:])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.parametrize("suffix", [slow_case("jsonl"), exhaustive_case("parquet")])
def test_a_hundred_thousand_rollouts_are_streamed(suffix, topical, tmp_path):
    """They hold 1.2 GB of text."""

    def peak(count):
        def batch(step):
            return [
                row | {"output": f"{row['output']} {step} {n} " + "x" * 12_000}
                for n, row in enumerate(verl_rows(topical, step=step))
            ]

        file, batches = tmp_path / f"{count}.{suffix}", map(batch, range(count))
        if suffix == "jsonl":
            with file.open("w") as text:
                text.writelines(json.dumps(row) + "\n" for rows in batches for row in rows)
        else:
            parquet.write_table(pa.concat_tables(map(pa.Table.from_pylist, batches)), file)
        command = sys.executable, "-c", PEAK, "diagnose", file, "--model", topical.folder, "--json"
        result, kib = subprocess.check_output(command).splitlines()
        file.unlink()
        assert (json.loads(result)["rollouts"], json.loads(result)["verdict"]) == (64 * count, "healthy")
        return int(kib) / 1024

    small, large = peak(1), peak(1563)
    print(f"{small:.0f} MiB for 64 rollouts, and {large:.0f} MiB for 100,032")
    assert large - small < 256


@pytest.mark.parametrize(("groups", "verdict"), [(2, "unclear"), (16, "unlikely")])
def test_a_few_groups_that_vary_alike_do_not_speak_against_filtering(groups, verdict, tmp_path, capsys):
    rows = [{"prompt": f"Task {n}", "response": "x", "reward": reward} for n in range(groups) for reward in (0, 1)]
    assert main(["diagnose", write_rows(tmp_path, rows), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["filter_helps"] == verdict
    assert main(["diagnose", write_rows(tmp_path, rows)]) == 0
    assert ("few groups to judge by" in capsys.readouterr().out) == (groups == 2)
