"""One config serves `train`, `sft` and `eval`. Each sets aside the keys that are for the others."""

from fastragen.config.schema import (
    AlgorithmConfig,
    CollapseConfig,
    Config,
    CriticConfig,
    FilterConfig,
    GradientsConfig,
    LoraConfig,
    SftConfig,
    TeacherConfig,
)

EXPERT = "expert"  # as `sft.data`: the task's own


def for_reinforcement(config: Config) -> Config:
    return config.model_copy(update={"sft": SftConfig()})


def for_warm_start(config: Config) -> Config:
    """Return the config with the plain likelihood of each token as its loss, and nothing that needs a group."""
    without_rl = {
        "algorithm": AlgorithmConfig(entropy_coef=0, aggregation="token-mean", correction="none"),
        "critic": CriticConfig(),
        "filter": FilterConfig(),
        "collapse": CollapseConfig(every=0),
        "gradients": GradientsConfig(),
    }
    rollout: dict[str, object] = {"temperature": 1.0, "top_p": 1.0, "top_k": None}
    rollout["group_size"] = max(2, config.rollout.group_size)
    if not config.eval.every:  # nothing is sampled, and the native engine costs nothing until it is used
        rollout |= {"engine": "native", "tensor_parallel": 1}
    return config.model_copy(update=without_rl).changed(
        sft={"data": config.sft.data or EXPERT}, train={"early_stop": False}, rollout=rollout
    )


def for_evaluation(config: Config) -> Config:
    """Return the config without a critic, a reference model, a teacher or fresh adapters."""
    untrained = {"algorithm": AlgorithmConfig(), "lora": LoraConfig(), "sft": SftConfig(), "teacher": TeacherConfig()}
    unscreened = FilterConfig().model_dump(include={"screen", "pilots", "candidates", "reward"})
    return config.model_copy(update=untrained).changed(
        train={"epochs": None}, vision={"train": False}, filter=unscreened
    )
