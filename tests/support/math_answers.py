"""Play real replies through the math task, beside plain math-verify.

`python -m tests.support.math_answers FOLDER` prints how often each agrees with the published verdicts, and where not.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from math_verify import parse, verify

from fastragen.envs.math.task import Math

# Texts that a reply may repeat until it is cut off, and on which a careless pattern takes quadratic time.
LOOPS = [
    *(
        "Adding 12 brings the total to 78.\n",
        "\\boxed{",
        "\\boxed{1} ",
        "\\boxed ",
        "\\text{",
        "<answer>",
        "<answer>1</answer>",
    ),
    *(
        "<think>",
        "$",
        "1",
        " ",
        "\n",
        "\\",
        "{",
        "(",
        ".",
        "*",
        "#",
        "#### ",
        "Answer: ",
        "a",
        "1, ",
        "1 or ",
        "x = ",
        "1 egg ",
    ),
]
RIGHT_SPELLINGS = {r"\text{4:30 p.m.}": r"4:30 \text{ p.m.}", "10{,}000": "10000"}


class Verdicts(NamedTuple):
    result: str
    reply: str
    published: bool
    ours: bool
    math_verify: bool

    @property
    def corrected(self):
        """The published verdict, but for the replies that it rejects for spelling the result differently."""
        spelling = RIGHT_SPELLINGS.get(self.result)
        return self.published or (spelling is not None and rf"\boxed{{{spelling}}}" in self.reply)


def episodes(env):
    """Yield the prompt and the seed of each validation episode."""
    for seed in range(env.task_counts["val"]):
        yield env.reset(seed=seed, options={"split": "val"})[0], seed


def as_validation(path, folder, **options):
    """Return the math task with all of a file's rows as its validation data."""
    names = ("question", "answer", *options.values())
    other = Path(folder) / "other.jsonl"
    other.write_text(json.dumps(dict.fromkeys(names, "0")))
    return Math(str(other), str(path), **options)


def first_reward(env, seed, reply):
    env.reset(seed=seed, options={"split": "val"})
    return env.step(reply)[1]


def judge_replies(data, folder):
    """Judge each whole reply as a run in the chat format would, on rows in verl's layout."""
    rows = [json.loads(line) for line in (Path(data) / "math/replies.jsonl").read_text().splitlines()]
    path = Path(folder) / "verl.jsonl"
    with path.open("w") as file:
        for row in rows:
            prompt = [{"role": "user", "content": row["question"]}]
            print(json.dumps({"prompt": prompt, "reward_model": {"ground_truth": row["answer"]}}), file=file)
    env = as_validation(path, folder)
    seeds = {messages[0]["content"]: seed for messages, seed in episodes(env)}
    return [
        Verdicts(
            row["answer"],
            reply,
            published,
            ours=first_reward(env, seeds[row["question"]], reply) == 1,
            math_verify=verify(parse(f"${row['answer']}$"), parse(reply)),
        )
        for row in rows
        for reply, published in zip(row["replies"], row["verdicts"], strict=True)
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        judged = judge_replies(sys.argv[1], temporary)
    for one in judged:
        if len({one.published, one.ours, one.math_verify}) > 1:
            print(f"{one.result}: {one.reply[-60:]!r} {one.published=}, {one.ours=}, {one.math_verify=}")
    right = [one for one in judged if one.published]
    for judge in ("ours", "math_verify"):
        print(
            f"{judge}: 1 for {sum(getattr(one, judge) for one in right)} of {len(right)} right replies; agrees on "
            f"{sum(getattr(one, judge) == one.published for one in judged)} of {len(judged)} as published, "
            f"and on {sum(getattr(one, judge) == one.corrected for one in judged)} as corrected"
        )
