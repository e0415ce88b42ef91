"""The results as the Markdown table of docs/performance.md."""

from bench.gpu_check.attention import DECODING_CASES, ONE_PATH_EACH
from bench.gpu_check.drop_in import FLEX, FORESTS, OURS
from fastragen_kernels.tree.flash import PackageFlash, TorchFlash

NOT_MEASURED = "Not measured"
_HEAD_GOALS = {"Qwen2.5-0.5B": (1.4, 1.25, 1.3), "Qwen2.5-7B": (1.15, 1.1, 1.2)}
_STEP_GOALS = {"native": 7, "vLLM": 7}
_PEERS = "TRL", "verl", "verl, Triton", "Liger"


def table(device, checks):
    """`checks` maps each check's name to its figures."""
    rows = [("Figure", "Goal", device), ("---",) * 3]
    for engine, goal in _STEP_GOALS.items():
        figures = checks.get(f"the paper's workload, {engine}", {})
        rows.append((f"The paper's workload, {engine}: a step", f"< {goal} s", _step(figures)))
    paper = checks.get("the paper's workload, native", {})
    rows += [
        ("Its rollout, native", "< 4 s", f"{paper['time/rollout']:.1f} s" if "time/rollout" in paper else NOT_MEASURED),
        (
            "A rollout's speed behind long prompts, over vLLM's",
            "≥ 2",
            _rollouts(checks, "a step behind long prompts, vLLM", "a step behind long prompts, native"),
        ),
        (
            "A rollout's speed on repetitive replies with drafts, over none",
            "",
            _rollouts(checks, "repetitive replies, drafts=0", "repetitive replies, drafts=auto"),
        ),
    ]
    update, attention = checks.get("an update behind a long prompt", {}), checks.get("attention's speed", {})
    rows += [
        ("A step behind prompts of 16,400 tokens", "", _step(checks.get("a step behind long prompts, native", {}))),
        (
            "An update's speed behind a long prompt, over a sequence at a time",
            "≥ 8",
            _ratio(update, ["a sequence at a time"], "shared"),
        ),
        (
            "Qwen3.5's update, over a sequence at a time",
            "≥ 5",
            _ratio(checks.get("Qwen3.5's update", {}), ["a sequence at a time"], "shared"),
        ),
    ]
    for case in ("one sequence", "behind a trunk"):
        rows += [
            (
                f"Attention, {case}: speed with {flash.name}, over Triton alone",
                "",
                _ratio(attention, [f"{case}: Triton"], f"{case}: {flash.name}"),
            )
            for flash in (PackageFlash, TorchFlash)
        ]
    for case in FORESTS:
        ratio = _ratio(checks.get("tree_attention's speed", {}), [f"{case}: {FLEX}"], f"{case}: {OURS}")
        rows.append((f"`tree_attention`'s speed over {FLEX}, {case} tokens", "", ratio))
    decoding = checks.get("the decoding kernel's speed", {})
    for case, (_, members, *_) in DECODING_CASES.items():
        peer = ONE_PATH_EACH if members > 1 else "PyTorch"
        ratio = _ratio(decoding, [f"{case}: {peer}"], f"{case}: Triton")
        rows.append((f"The decoding kernel's speed over {peer}, {case} tokens", "", ratio))
    for model in _HEAD_GOALS:
        figures, ours = checks.get(f"the divergence's speed, {model}", {}), "linear_divergence"
        rows += [
            (f"{model}'s `{ours}`, over four bare passes", "≤ 1.25", _ratio(figures, [ours], "four bare passes")),
            ("Its speed over the best peer", "≥ 1.5", _ratio(figures, ["TRL", "Liger"], ours)),
        ]
    for model, (forward, both, peers) in _HEAD_GOALS.items():
        figures = checks.get(f"head's speed, {model}", {})
        ours = "forward and backward: linear_logprobs"
        rows += [
            (
                f"{model}'s head: forward, over one bare pass",
                f"≤ {forward}",
                _ratio(figures, ["forward: linear_logprobs"], "forward: one bare pass"),
            ),
            (
                "Forward and backward, over four",
                f"≤ {both}",
                _ratio(figures, [ours], "forward and backward: four bare passes"),
            ),
            (
                "`linear_loss`'s speed over the best peer",
                f"≥ {peers}",
                _ratio(
                    figures, [f"forward and backward: {peer}" for peer in _PEERS], "forward and backward: linear_loss"
                ),
            ),
            (
                "`linear_logprobs`'s workspace, MiB",
                "≤ 512",
                figures[ours]["workspace MiB"] if _is_timed(figures, ours) else NOT_MEASURED,
            ),
        ]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _step(figures):
    if "time/step" not in figures:
        return NOT_MEASURED
    step, rollout, update, mi = (figures[f"time/{name}"] for name in ("step", "rollout", "update", "collapse"))
    return (
        f"{step:.1f} s: rollout {rollout:.1f}, update {update:.1f}; MI adds {mi:.1f} at every fifth. "
        f"{figures['reserved GiB']:.0f} GiB reserved, {figures['estimated GiB']:.0f} estimated"
    )


def _rollouts(checks, numerator, denominator):
    times = [checks.get(name, {}).get("time/rollout") for name in (numerator, denominator)]
    return NOT_MEASURED if None in times else f"{times[0] / times[1]:.2f}"


def _ratio(figures, numerators, denominator):
    """The fastest of the `numerators` that ran, over the `denominator`."""
    times = [figures[name]["ms"] for name in numerators if _is_timed(figures, name)]
    if not times or not _is_timed(figures, denominator):
        return NOT_MEASURED
    return f"{min(times) / figures[denominator]['ms']:.2f}"


def _is_timed(figures, name):
    return isinstance(figures.get(name), dict)
