"""The schema of a run's config: kinds of values, each section, and the whole.

docs/reference/config.md describes every key.
"""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from fastragen.config.algorithms import ALGORITHMS, LOSS_DEFAULTS, Aggregation, Algorithm, AlgorithmName
from fastragen.config.conflicts import conflicts
from fastragen.config.objects import name_of
from fastragen.config.storing import Storable

Convention = Literal["paper", "ragen"]
Strategy = Literal["top_p", "top_k", "top_k_abs", "min_p", "none"]
Mass = Literal["linear", "softmax"]
Correction = Literal["truncated", "masked", "dppo", "none"]

ACTIVE_IN_A_BATCH = 128
MOST_STALENESS = 32


# Arguments of transformers' apply_chat_template.
_SET_BY_THE_TRAINER = (
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
)


def check_convention(convention: str) -> None:
    _check_choice("convention", convention, get_args(Convention))


def check_filter(strategy: str, value: float, mass: str) -> None:
    _check_choice("strategy", strategy, get_args(Strategy))
    _check_choice("mass", mass, get_args(Mass))
    if strategy == "none":
        return
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"value must be a number, not {value!r}")
    if mass != "linear" and strategy != "top_p":
        raise ValueError(f"mass {mass!r} applies to top_p only, not to {strategy}")
    if strategy == "top_k_abs":
        if not (math.isfinite(value) and value >= 1 and value == int(value)):
            raise ValueError(f"for top_k_abs, value is a number of groups, 1 or more, not {value}")
    elif strategy == "top_p":
        if not value >= 0:
            raise ValueError(f"for top_p, value is a share of the total score, such as 0.9, not {value}")
    elif not 0 <= value <= 1:
        hint = "; top_k_abs takes a number of groups" if strategy == "top_k" else ""
        raise ValueError(f"for {strategy}, value is a fraction from 0 to 1, not {value}{hint}")


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(
            f"a number is needed, not {str(value).lower()}. To turn it off, write 0 for a period, or else null"
        )
    return value


def one_of(choices: str) -> WrapValidator:
    """Report a value that suits no member of a union once, and not once for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"it should be {choices}, not {value!r}") from None

    return WrapValidator(validate)


AGENTS = ("agent", "verifiers")  # the tasks that call the endpoint

Integer = Annotated[int, BeforeValidator(not_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(not_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Period = Annotated[Integer, Field(ge=0)]  # in steps; 0 is off
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Share = Annotated[Number, Field(gt=0, lt=1)]
TopP = Annotated[Number, Field(gt=0, le=1)]
Discount = Annotated[Number, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
Importable = Annotated[Name | Callable[..., Any], one_of("a name, or in Python a function or a class")]
Switch = Annotated[bool | Literal["auto"], one_of("true, false or auto")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


class ModelConfig(Section):
    name: Name
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template: Name | None = None  # a file, to use in place of the tokenizer's

    @property
    def location(self) -> str:
        return _location(self.name)


def _location(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


class TeacherConfig(Section):
    name: Name | None = None
    coef: Positive = 1.0
    divergence: Literal["reverse", "forward", "jsd"] = "reverse"
    alone: bool = False

    @property
    def location(self) -> str | None:
        return self.name and _location(self.name)


class EnvConfig(Section):
    """Every key but `name` is an argument of the task's class, and is checked against its signature."""

    model_config = ConfigDict(extra="allow")
    name: Importable


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "native"] = "auto"
    format: Literal["auto", "tags", "chat"] = "auto"
    template: dict[str, Any] = {}
    tool_syntax: Literal["auto", "hermes", "qwen_xml", "glm", "gemma", "harmony", "mistral", "llama"] = "auto"
    prompts: Count = 8
    group_size: Count = 16
    max_turns: Count = 5
    max_tokens: Count = 400
    think: bool = True
    think_budget: Count | None = None
    context_turns: Count | None = None
    max_actions: Count | None = None
    max_context: Count | None = None
    max_active: Count = ACTIVE_IN_A_BATCH
    staleness: Annotated[Integer, Field(ge=0, le=MOST_STALENESS)] = 0
    temperature: Positive = 1.0
    top_p: TopP = 1.0
    top_k: Annotated[Annotated[Integer, Field(ge=2)] | None, one_of("2 or more, or null for all tokens")] = None
    invalid_penalty: NonNegative = 0.1
    env_timeout: Positive = 60.0
    episode_timeout: Positive | None = None
    outage_wait: NonNegative = 60.0
    save_every: Period = 1
    max_logprob_gap: Positive | None = None
    cuda_graphs: bool = True
    drafts: Annotated[
        Annotated[Integer, Field(ge=0, le=16)] | Literal["auto"], one_of("a whole number from 0 (off) to 16, or auto")
    ] = "auto"
    tensor_parallel: Count = 1
    gpu_memory: Annotated[Share | Literal["auto"], one_of("a share above 0 and below 1, or auto")] = "auto"
    vllm_sleep: Switch = "auto"
    vllm: dict[str, Any] = {}

    @property
    def forgets_turns(self) -> bool:
        return (self.context_turns or self.max_turns) < self.max_turns

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    @property
    def most_cached(self) -> int:
        """The episodes that the engine's cache should hold. Those that wait in further batches can be evicted."""
        return min(self.max_active, max(ACTIVE_IN_A_BATCH, self.max_active // (self.staleness + 1)))

    @property
    def demands_drafts(self) -> bool:
        """Whether a number of drafts is asked for, which only the native engine can give."""
        return self.drafts not in ("auto", 0)

    @model_validator(mode="before")
    @classmethod
    def _room_for_each_batch(cls, values: Any) -> Any:
        with suppress(TypeError, LookupError, ValueError, OverflowError):  # the field's own check names those
            return {"max_active": ACTIVE_IN_A_BATCH * (max(int(values["staleness"]), 0) + 1)} | values
        return values

    @field_validator("template")
    @classmethod
    def _only_variables_of_the_template(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if name in _SET_BY_THE_TRAINER or name.startswith("return_"):
                raise ValueError(f"it takes the template's own variables, such as enable_thinking, and not {name}")
        return options

    @model_validator(mode="after")
    def _leave_room_for_an_answer(self) -> Self:
        if self.think_budget is not None and self.think_budget >= self.max_tokens:
            raise ValueError(
                f"think_budget ({self.think_budget}) leaves none of max_tokens ({self.max_tokens}) for the answer. "
                "Lower rollout.think_budget or raise rollout.max_tokens"
            )
        return self


class FilterConfig(Section):
    strategy: Strategy = "top_p"
    value: Number = 0.9
    mass: Mass = "linear"
    include_zero: bool = False
    metric: Literal["reward_variance", "reward", "reward_sum", "entropy", "entropy_variance", "length"] = (
        "reward_variance"
    )
    reward: Name | None = None
    keep: Literal["largest", "smallest", "random"] = "largest"
    skip: NonNegative = 0.0
    extremes: Count | None = None
    soft_weights: bool = False
    loss_scale: Literal["none", "linear", "sqrt"] = "none"
    screen: bool = False
    pilots: Annotated[Integer, Field(ge=2)] = 4
    candidates: Annotated[Integer, Field(ge=1, le=64)] = 4

    @model_validator(mode="after")
    def _value_suits_strategy(self) -> Self:
        check_filter(self.strategy, self.value, self.mass)
        return self


class AlgorithmConfig(Section):
    name: AlgorithmName = "grpo"
    advantage: Importable | None = None
    loss: Importable | None = None
    aggregation: Aggregation | None = None
    clip_low: Discount = 0.2
    clip_high: NonNegative = 0.28
    dual_clip: Annotated[Number, Field(gt=1)] = 3.0
    entropy_coef: Number = 0.001
    kl_coef: NonNegative = 0.0
    kl_estimator: Literal["k1", "k2", "k3", "exact"] = "k3"
    kl_in: Literal["loss", "reward"] = "loss"
    correction: Literal["auto", Correction] = "auto"
    importance_cap: Annotated[Number, Field(ge=1)] | None = None
    credit: Literal["episode", "turn"] = "episode"
    turn_gamma: Discount = 0.95
    turn_weight: NonNegative = 1.0
    gamma: Discount = 1.0
    lam: Discount = 1.0
    max_resamples: Annotated[Integer, Field(ge=0)] = 3

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_loss(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key, names in (("loss", tuple(LOSS_DEFAULTS)), ("advantage", ("gigpo",))):
            if values.get("name") in names:
                raise ValueError(f"{values['name']} goes with an algorithm. Set algorithm.{key}={values['name']}")
        loss = values.get("loss")
        return LOSS_DEFAULTS.get(loss, {}) | values if isinstance(loss, str) else values

    @property
    def traits(self) -> Algorithm:
        return ALGORITHMS[self.name]

    @property
    def averaging(self) -> Aggregation:
        """The aggregation in force: the config's, or else the algorithm's own."""
        return self.aggregation or self.traits.aggregation


class CriticConfig(Section):
    lr: NonNegative = 1e-5
    warmup: Period = 0
    value_clip: Positive = 0.5


class LoraConfig(Section):
    rank: Count | None = None
    alpha: Positive = 64.0
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    export: Literal["adapter", "merged"] = "adapter"

    @field_validator("rank", "targets", mode="before")
    @classmethod
    def _as_other_trainers_write_them(cls, value: Any) -> Any:
        return None if value == "all-linear" or (value == 0 and value is not False) else value


class VisionConfig(Section):
    train: bool = False
    processor: dict[str, Any] = {}
    max_images: Count = 64
    cache_gib: NonNegative = 2.0


class TrainConfig(Section):
    steps: Count = 200
    epochs: Positive | None = None
    lr: NonNegative = 1e-6
    lr_warmup: Period = 0
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    lr_floor: Fraction = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    mini_batch: Count = 32
    token_budget: Annotated[Count | Literal["auto"], one_of("a whole number from 1 up, or auto")] = "auto"
    fuse_layers: Switch = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    flash_attention: Switch = "auto"
    activation_checkpointing: bool | None = None
    early_stop: bool = False

    @field_validator("activation_checkpointing", mode="before")
    @classmethod
    def _auto_is_null(cls, value: Any) -> Any:
        return None if value == "auto" else value


class SftConfig(Section):
    data: Name | None = None
    only_successes: bool = False
    subset: Name | None = None
    split: Name = "train"
    skip_bad_rows: bool | None = None
    image_column: Name | Literal[False] | None = None


class EvalConfig(Section):
    every: Period = 10
    episodes: Count = 512
    samples: Count = 1
    temperature: NonNegative = 0.5
    top_p: TopP = 1.0
    top_k: Count | None = None


class CollapseConfig(Section):
    every: Period = 5
    samples: Annotated[Integer, Field(ge=2)] = 64
    alarm: Literal["warn", "stop", "recover", "none"] = "warn"
    attempts: Count = 3
    window: Count = 3


class LogConfig(Section):
    tensorboard: bool = False
    wandb: Name | None = None  # the project


class GradientsConfig(Section):
    every: Period = 0
    buckets: Count = 6


class CheckpointConfig(Section):
    every: Period = 50
    keep: Count = 2
    background: bool = True
    allow_new_data: bool = False


class ParallelConfig(Section):
    shard_size: Count | None = None
    cpu_offload: bool = False
    keep_gathered: Switch = "auto"
    timeout: Positive = 1800.0


class Config(Section, Storable):
    version: Annotated[Integer, Field(ge=1, le=1)] = 1
    model: ModelConfig
    env: EnvConfig
    rollout: RolloutConfig = RolloutConfig()
    filter: FilterConfig = FilterConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    teacher: TeacherConfig = TeacherConfig()
    critic: CriticConfig = CriticConfig()
    lora: LoraConfig = LoraConfig()
    vision: VisionConfig = VisionConfig()
    sft: SftConfig = SftConfig()
    eval: EvalConfig = EvalConfig()
    collapse: CollapseConfig = CollapseConfig()
    gradients: GradientsConfig = GradientsConfig()
    log: LogConfig = LogConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()
    convention: Convention = "paper"
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    output_dir: Name = "runs/fastragen"

    @model_validator(mode="before")
    @classmethod
    def _no_reasoning_to_measure(cls, values: Any) -> Any:
        """With `rollout.think` off, the default of `collapse.every` is 0."""
        if not isinstance(values, dict):
            return values
        rollout = values.get("rollout")
        think = rollout.get("think") if isinstance(rollout, dict) else getattr(rollout, "think", None)
        collapse = values.get("collapse") or {}
        if think is False and isinstance(collapse, dict):
            return values | {"collapse": {"every": 0} | collapse}
        return values

    @property
    def may_restrict_tokens(self) -> bool:
        """Whether training may draw tokens from sets. Any agent can ask for a schema."""
        return self.rollout.truncates or self.env.name in AGENTS

    @model_validator(mode="before")
    @classmethod
    def _more_turns_for_an_agent(cls, values: Any) -> Any:
        """Each of an agent's calls is a turn, and few agents would get by on the usual default."""
        if not isinstance(values, dict) or not isinstance(env := values.get("env"), dict):
            return values
        rollout = values.get("rollout") or {}
        if env.get("name") in AGENTS and isinstance(rollout, dict):
            return values | {"rollout": {"max_turns": 32} | rollout}
        return values

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if found := list(conflicts(self)):
            raise ValueError(".\n".join(found))
        return self

    @property
    def is_supervised(self) -> bool:
        """Whether this is the config of a warm start. Each command first sets or clears `sft.data`."""
        return self.sft.data is not None

    @property
    def needs_a_reward(self) -> bool:
        """Whether every episode must earn one. Screening and resampling would take none for rewards that are equal."""
        return self.teacher.name is None or self.filter.screen or self.algorithm.traits.resamples

    @property
    def ignores_rewards(self) -> bool:
        """Whether only the teacher's term would train the model in RL: by choice, or as its data set has no reward."""
        lacks_a_reward = self.env.name == "dataset" and not (self.env.model_extra or {}).get("reward")
        return self.teacher.name is not None and (self.teacher.alone or lacks_a_reward)

    @property
    def is_pure_distillation(self) -> bool:
        """Whether the teacher's term is the whole loss."""
        return self.teacher.alone if self.is_supervised else self.ignores_rewards

    @property
    def correction(self) -> Correction:
        """How the loss allows for tokens that other weights, or another engine, have sampled."""
        algorithm = self.algorithm
        if algorithm.correction != "auto":
            return algorithm.correction
        if self.rollout.staleness:
            return "dppo"  # docs/study.md compares them
        return "truncated" if algorithm.importance_cap else "none"

    @property
    def method(self) -> str:
        """How the model is trained, in a few words."""
        algorithm = self.algorithm
        parts = ["sft"] if self.is_supervised else [algorithm.name, algorithm.advantage, algorithm.loss]
        names = [] if self.is_pure_distillation else [name_of(part) for part in parts if part is not None]
        return " + ".join(names + ["distillation"] * (self.teacher.name is not None))

    def changed(self, **sections: dict[str, Any]) -> "Config":
        """Return a copy with some keys changed, as in `changed(train={"steps": 3})`. They are not checked."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()}
        )

    def overridden(self, changes: dict[str, Any]) -> "Config":
        """As `changed`, for keys such as "train.steps"."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in changes.items():
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value
        return self.changed(**sections)

    def value(self, key: str) -> Any:
        return attrgetter(key)(self)

    def rng(self, purpose: str, step: int = 0) -> random.Random:
        """Return the random generator for one purpose in one step.

        All of a run's randomness comes from here, so a checkpoint need not hold any.
        """
        return random.Random(f"{self.seed}/{purpose}/{step}")
