"""What sets each algorithm and each built-in loss apart. The rest of the code asks these records, and not a name."""

from dataclasses import dataclass
from typing import Literal

AlgorithmName = Literal["grpo", "ppo", "dr_grpo", "dapo", "rloo"]
Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"]


@dataclass(frozen=True)
class Algorithm:
    # What a return is compared with: a critic's values, the mean of its group, or the mean of the group's others.
    baseline: Literal["critic", "group_mean", "leave_one_out"]
    aggregation: Aggregation  # how tokens' losses are averaged, unless the config says otherwise
    divides_by_std: bool = False  # advantages are divided by the standard deviation of their group's returns
    resamples: bool = False  # groups of equal returns are dropped, and more are played in their place
    allows_kl: bool = True

    @property
    def has_critic(self) -> bool:
        return self.baseline == "critic"


ALGORITHMS: dict[str, Algorithm] = {
    "ppo": Algorithm("critic", "token-mean"),
    "grpo": Algorithm("group_mean", "seq-mean-token-mean", divides_by_std=True),
    "dr_grpo": Algorithm("group_mean", "seq-mean-token-sum"),
    "dapo": Algorithm("group_mean", "token-mean", divides_by_std=True, resamples=True, allows_kl=False),
    "rloo": Algorithm("leave_one_out", "token-mean"),
}

# What a built-in loss changes of the config's defaults. GSPO's ratio is a mean, and so moves far less than a token's.
# CISPO's paper has no lower clip; the cap of 5 is that of ScaleRL (Khatri et al. 2025), which TRL also advises.
LOSS_DEFAULTS: dict[str, dict[str, object]] = {
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "seq-mean-token-mean"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0, "aggregation": "token-mean"},
}
