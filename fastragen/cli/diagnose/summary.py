"""A diagnosis in words."""

import textwrap
from collections.abc import Iterator
from typing import Any

from fastragen.cli.diagnose.rewards import are_enough_groups
from fastragen.collapse.alarm import USUAL_CAUSES
from fastragen.terminal import one_line

_METRICS = {
    "retrieval_accuracy": "how often a reasoning fits its own prompt best",
    "retrieval_chance_level": "the same, for a model that ignores its prompt",
    "mi_seq_estimate": "MI, in nats",
    "mi_upper_bound": "the most that it can be",
    "mi_estimate": "MI for a token",
    "mi_zscore": "that, over the spread of the marginal",
    "conditional_entropy_est": "entropy for a token, given the prompt",
    "reasoning_entropy_est": "the same, not given the prompt",
}
_MEANINGS = {
    "diverse reasoning": "Reasoning depends on the prompt, and varies from sample to sample.",
    "compressed reasoning": "Reasoning depends on the prompt, but hardly varies, so there is little exploration.",
    "template collapse": "Reasoning varies, but hardly depends on the prompt. Entropy would not show this.",
    "exploding entropy": "Reasoning is close to noise, which is no template.",
    "low-entropy collapse": "Reasoning is nearly the same text, whatever the prompt.",
}
_FILTERING = {
    "likely": "Filtering is likely to help: the variance sits in a few groups",
    "unclear": "Filtering may or may not help",
    "unlikely": "Filtering is unlikely to help: rewards vary about equally in every group",
}


def describe(result: dict[str, Any]) -> str:
    steps = f" over {result['steps']} steps" if result["steps"] > 1 else ""
    parts = [one_line(f"{result['rollouts']:,} rollouts{steps} ({result['format']})")]
    parts += ["\n".join(map(one_line, _rewards(result)))] if "reward_mean" in result else []
    parts += ["\n".join(_information(result))] if "intervals" in result else []
    parts.append(textwrap.fill(f"Verdict: {_verdict(result)}", 110))
    if finding := result.get("finding"):
        said = "The run's own figures, at step {step}: {kind}. {evidence} {advice}".format_map(finding)
        parts.append(textwrap.fill(one_line(said), 110, break_on_hyphens=False))
    return "\n\n".join(parts)


def _rewards(result: dict[str, Any]) -> Iterator[str]:
    yield f"Rewards, from {', '.join(result['reward_fields'])}: mean {result['reward_mean']:.3g}"
    if "groups" not in result:
        yield "  No group has two rollouts, so their variance cannot be measured."
        return
    groups = result["groups"]
    quartiles = " · ".join(f"{value:.3g}" for value in result["reward_variance_quartiles"])
    yield f"  Variance within a group: mean {result['reward_variance']:.3g}; least, quartiles and most {quartiles}"
    if equal := result["zero_variance_groups"]:
        yield f"  Groups whose rewards are all equal, and so give no learning signal: {equal:,} of {groups:,}"
    else:
        yield "  Rewards vary within every group, so each gives a learning signal"
    kept = f"{result['groups_kept']:,} of {groups:,} ({result['filter_kept_ratio']:.0%})"
    yield f"  Top-p {result['top_p']:g} would keep {kept}"
    if "filter_helps" in result:
        yield f"  {_FILTERING[result['filter_helps']]}"
        yield f"  (their spread is {result['variance_spread']:.2f}; the paper saw gains above 1, and a loss at 0.33)"
        if not are_enough_groups(groups, result["steps"]):
            yield "  These are few groups to judge by, so log more of them."
    elif result["reward_variance"]:
        yield "  With a single prompt in each step, there is no telling whether filtering would help."
    else:
        yield "  Filtering would keep nothing. The tasks are too hard or too easy, or the reward is broken."


def _information(result: dict[str, Any]) -> Iterator[str]:
    first, *later = result["measured_steps"]
    steps = f", from step {first}" + "".join(f" to {last}" for last in later[-1:]) if result["steps"] > 1 else ""
    yield f"Reasoning: {result['samples']} samples under {result['prompts']} prompts{steps}, with 95% intervals"
    for key, meaning in _METRICS.items():
        low, high = result["intervals"][key]
        spread = f"[{low:.3f}, {high:.3f}]" if high - low > 1e-9 else ""
        yield f"  {key:<24}{result[key]:>9.3f}  {spread:<20}  {meaning}"
    if result["empty_reasoning"]:
        yield f"  Replies with no reasoning, which are left out: {result['empty_reasoning']}"


def _verdict(result: dict[str, Any]) -> str:
    if "regime" in result:
        usual = "" if "finding" in result else USUAL_CAUSES.get(result["regime"], "")
        return f"{result['verdict']} ({result['regime']}). {_MEANINGS[result['regime']]} {usual}".rstrip()
    if result["verdict"] == "inconclusive":
        return "inconclusive. There are too few samples to tell. Log more; --prompts and --samples cap them."
    return "MI was not measured" + ("; see the note." if "measured_steps" in result else ". Add --model for that.")
