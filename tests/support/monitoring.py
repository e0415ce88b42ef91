"""Made-up measurements for the alarm, and the guides' examples for other trainers."""

import re

from fastragen.collapse import alarm
from tests.support.helpers import ROOT


def reading(signal, entropy=1.0, rng=None, samples=64, prefix=alarm.FIRST_TURN, chance=1 / 8):
    accuracy = chance + signal * (1 - chance)
    accuracy = accuracy if rng is None else rng.binomial(samples, accuracy) / samples
    values = {"retrieval_accuracy": accuracy, "retrieval_above_chance": accuracy - chance, "samples": samples}
    values |= {"retrieval_chance_level": chance, "conditional_entropy_est": entropy}
    return {f"{prefix}/{key}": value for key, value in values.items()}


PREFIX = "collapse_first_turn_sample/"
_GUIDES = "".join((ROOT / f"docs/guides/{name}.md").read_text() for name in ("integrations", "prefix-sharing"))
EXAMPLES = re.findall(r"```python\n(.*?)```", _GUIDES, re.S)


def example(marker):
    return next(code for code in EXAMPLES if marker in code)
