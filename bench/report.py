"""A benchmark run's table of ratios, and its plot."""

from dataclasses import dataclass


@dataclass
class Entry:
    name: str
    role: str  # floor: the bare work; ours; plain: the obvious PyTorch; peer: another library
    seconds: float
    workspace: int | None
    error: float | None


def table(groups):
    yield f"{'':<32}{'ms':>11}{'× floor':>9}{'speed over: plain':>19}{'best peer':>11}{'workspace MiB':>15}{'error':>9}"
    for group, entries in groups.items():
        floor, plain, peer = (
            min((entry.seconds for entry in entries if entry.role == role), default=None)
            for role in ("floor", "plain", "peer")
        )
        yield group
        for entry in entries:
            cells = [
                (entry.seconds * 1e3, "11.2f"),
                (floor and entry.seconds / floor, "9.2f"),
                (plain and plain / entry.seconds, "19.2f"),
                (peer and peer / entry.seconds, "11.2f"),
                (entry.workspace and entry.workspace / 2**20, "15.0f"),
                (entry.error, "9.0e"),
            ]
            texts = (
                f"{'-':>{int(form.split('.')[0])}}" if value is None else format(value, form) for value, form in cells
            )
            yield f"  {entry.name:<30}{''.join(texts)}"


def plot(groups, path):
    """Time and workspace of the head's forward and backward pass, a row for each shape."""
    import matplotlib.pyplot as plt

    groups = {name: entries for name, entries in groups.items() if name.startswith("head, forward and backward")}
    if not groups:
        raise ValueError("--plot needs the benchmarks of the head's forward and backward pass")
    figure, axes = plt.subplots(len(groups), 2, figsize=(9, 2.9 * len(groups)), sharey="row", squeeze=False)
    for (left, right), (group, entries) in zip(axes, groups.items(), strict=True):
        entries = sorted(entries, key=lambda entry: -entry.seconds)
        colours = [{"ours": "#1f6feb", "floor": "#d0d7de"}.get(entry.role, "#8c959f") for entry in entries]
        for axis, title, values, form in (
            (left, "seconds", [entry.seconds for entry in entries], "%.3g"),
            (right, "workspace, MiB", [(entry.workspace or 0) / 2**20 for entry in entries], "%.0f"),
        ):
            axis.bar_label(axis.barh([entry.name for entry in entries], values, color=colours), fmt=form, padding=3)
            axis.set_xlabel(title)
            axis.margins(x=0.12)
            axis.spines[["top", "right"]].set_visible(False)
        left.set_title(group, loc="left", fontsize=10)
    figure.tight_layout()
    figure.savefig(path, dpi=120, facecolor="white")
