"""Combinations of options that make no sense, each with the reason and the fix."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastragen.config.schema import Config


def conflicts(config: "Config") -> Iterator[str]:
    """Yield a message for each conflict in the config."""
    yield from _idle_options(config)
    yield from _algorithm(config)
    yield from _filter(config)
    if config.teacher.name is not None:
        yield from _teacher(config)
    if config.filter.screen:
        yield from _screening(config)
    if config.eval.samples > 1 and config.eval.temperature == 0:
        yield (
            f"At eval.temperature=0, the {config.eval.samples} samples of a task would all be the same. Raise "
            "eval.temperature, or set eval.samples=1"
        )
    rollout = config.rollout
    if not rollout.think and rollout.think_budget is not None:
        yield "With rollout.think off there is no reasoning to budget. Set rollout.think_budget=null"
    if not rollout.think and config.collapse.every:
        yield "With rollout.think off there is no reasoning whose MI could be measured. Set collapse.every=0"
    if rollout.demands_drafts and (rollout.engine == "vllm" or rollout.tensor_parallel > 1):
        native = "rollout.engine=native" + (" rollout.tensor_parallel=1" if rollout.tensor_parallel > 1 else "")
        yield (
            f"rollout.drafts={rollout.drafts} needs the native engine, as vLLM's drafts would change which tokens are "
            f"sampled. Set rollout.drafts=auto, or {native}"
        )
    if rollout.staleness and (config.filter.screen or config.algorithm.traits.resamples):
        key = "filter.screen" if config.filter.screen else f"algorithm.name={config.algorithm.name}"
        yield (
            f"With {key} a step's tasks depend on the rewards of the steps before it, so its batch cannot start early. "
            "Set rollout.staleness=0, or train without that"
        )
    if config.gradients.every and config.gradients.buckets > rollout.prompts:
        yield (
            f"gradients.buckets ({config.gradients.buckets}) needs a group for each, but rollout.prompts is "
            f"{rollout.prompts}. Lower the first or raise the second"
        )


def _idle_options(config: "Config") -> Iterator[str]:
    """Find keys that differ from their defaults, but that nothing would read."""
    algorithm = config.algorithm
    strategy = config.filter.strategy
    ranks_by_reward = strategy != "none" and config.filter.metric.startswith("reward")
    ranks_by_reward |= config.filter.soft_weights or algorithm.traits.resamples
    for keys, in_use, needs in (
        (
            ["algorithm.gamma", "algorithm.lam", "critic.lr", "critic.warmup", "critic.value_clip"],
            algorithm.traits.has_critic,
            "algorithm.name=ppo, the one with a critic",
        ),
        (["algorithm.max_resamples"], algorithm.traits.resamples, "algorithm.name=dapo"),
        (["algorithm.max_resamples"], not config.filter.screen, "filter.screen=false, as screening refills the batch"),
        (
            ["algorithm.turn_gamma"],
            algorithm.credit == "turn" or algorithm.advantage is not None,
            "algorithm.credit=turn, or an algorithm.advantage",
        ),
        (["algorithm.turn_weight"], algorithm.advantage is not None, "algorithm.advantage=gigpo"),
        (["algorithm.dual_clip"], algorithm.loss not in ("gspo", "cispo"), "the default algorithm.loss"),
        (["algorithm.importance_cap"], config.correction != "none", "an algorithm.correction"),
        (["rollout.max_actions"], config.rollout.format != "chat", "rollout.format=tags"),
        (["rollout.tool_syntax"], config.rollout.format != "tags", "rollout.format=chat"),
        (["train.lr_floor"], config.train.lr_schedule != "constant", "train.lr_schedule=cosine or linear"),
        (["algorithm.kl_in", "algorithm.kl_estimator"], algorithm.kl_coef > 0, "an algorithm.kl_coef above 0"),
        (["teacher.coef", "teacher.divergence", "teacher.alone"], config.teacher.name is not None, "a teacher.name"),
        (["lora.alpha", "lora.targets", "lora.export"], config.lora.rank is not None, "a lora.rank"),
        (["filter.metric", "filter.keep"], strategy != "none", "a filter.strategy other than none"),
        (["filter.reward"], ranks_by_reward, "a filter that ranks groups by their rewards"),
        (["filter.skip"], strategy in ("top_k", "top_k_abs"), "filter.strategy=top_k or top_k_abs"),
        (["filter.pilots", "filter.candidates"], config.filter.screen, "filter.screen=true"),
        (["collapse.window"], config.collapse.every > 0, "a collapse.every above 0"),
        (["collapse.alarm"], config.collapse.every > 0 or config.collapse.alarm != "stop", "a collapse.every above 0"),
        (["collapse.attempts"], config.collapse.alarm == "recover", "collapse.alarm=recover"),
        (["gradients.buckets"], config.gradients.every > 0, "a gradients.every above 0"),
    ):
        if in_use:
            continue
        for key in keys:
            section_name, name = key.split(".")
            section = getattr(config, section_name)
            if getattr(section, name) != type(section).model_fields[name].default:
                yield f"{key} has no effect without {needs}. Set that, or remove this"


def _algorithm(config: "Config") -> Iterator[str]:
    algorithm = config.algorithm
    if algorithm.advantage is not None:
        for key, is_set in (
            ("name=ppo", algorithm.traits.has_critic),
            ("credit=turn", algorithm.credit == "turn"),
            ("kl_in=reward", algorithm.kl_in == "reward"),
        ):
            if is_set:
                yield f"algorithm.{key} decides the advantages, and so does algorithm.advantage. Remove one of them"
    compares_episodes = not algorithm.traits.has_critic and algorithm.advantage in (None, "gigpo")
    if compares_episodes and config.rollout.group_size == 1 and not config.ignores_rewards:
        yield (
            f"{algorithm.name} compares the episodes of a group, so in a group of one every advantage is 0. Raise "
            "rollout.group_size to 2 or more, or set algorithm.name=ppo"
            + (", or teacher.alone=true" if config.teacher.name else "")
        )
    if algorithm.kl_estimator == "exact" and algorithm.kl_in == "reward":
        yield (
            "The exact KL does not depend on which token was sampled, so as a reward it would not hold that token "
            "back. Set algorithm.kl_in=loss, or algorithm.kl_estimator=k1"
        )
    if algorithm.kl_coef and not algorithm.traits.allows_kl:
        yield (
            f"{algorithm.name} has no KL term. Set algorithm.kl_coef=0, or take grpo with "
            f"algorithm.aggregation={algorithm.averaging}"
        )
    if algorithm.traits.resamples and config.filter.include_zero and config.filter.metric == "reward_variance":
        yield f"{algorithm.name} drops the groups that filter.include_zero would keep. Set filter.include_zero=false"
    if algorithm.traits.has_critic and config.train.epochs is None and config.critic.warmup >= config.train.steps:
        yield "critic.warmup takes up all of train.steps, so the policy would never be trained. Raise train.steps"


def _filter(config: "Config") -> Iterator[str]:
    options = config.filter
    group_size = config.rollout.group_size
    ranks_by_variance = options.strategy != "none" and options.metric.endswith("variance")
    if group_size == 1 and ranks_by_variance and not config.ignores_rewards:
        yield (
            f"filter.strategy {options.strategy!r} ranks groups by {options.metric.replace('_', ' ')}, and a group of "
            "one has none. Raise rollout.group_size to 2 or more, or set filter.strategy=none"
        )
    if options.strategy == "top_p" and (options.value > 1 or (options.value == 0 and options.mass == "linear")):
        yield f"For top_p, filter.value is a share above 0 and up to 1, such as 0.9, not {options.value:g}"
    takes_shares = options.strategy == "min_p" or (options.strategy == "top_p" and options.mass == "linear")
    if takes_shares and options.metric in ("reward", "reward_sum"):
        yield (
            f"filter.metric {options.metric!r} can be negative, so a share of it means nothing. Use top_k, or top_p "
            "with filter.mass=softmax"
        )
    if options.strategy == "min_p" and options.keep == "smallest":
        yield "min_p measures from the largest score, so it cannot keep the smallest. Use top_p or top_k"
    if options.soft_weights and options.strategy != "none":
        yield "filter.soft_weights takes the place of dropping groups. Set filter.strategy=none"
    if options.soft_weights and group_size == 1:
        yield "filter.soft_weights goes by reward variance, and a group of one has none. Raise rollout.group_size"
    if options.extremes is not None and 2 * options.extremes >= group_size:
        yield f"The best and worst {options.extremes} of {group_size} episodes are all of them. Lower filter.extremes"
    if options.strategy == "top_k" and options.skip and (options.skip >= 1 or options.skip + options.value > 1 + 1e-9):
        yield "For top_k, filter.skip and filter.value are shares of the groups, and together cannot pass 1"
    if options.strategy == "top_k_abs" and (options.skip % 1 or options.skip >= config.rollout.prompts):
        yield "For top_k_abs, filter.skip is a whole number of groups, fewer than rollout.prompts"


def _teacher(config: "Config") -> Iterator[str]:
    if config.train.early_stop:
        yield (
            "train.early_stop ends a run whose rewards no longer vary, from which a teacher still teaches. Set "
            "train.early_stop=false"
        )
    if config.rollout.truncates:
        yield (
            "Under rollout.top_p or rollout.top_k a teacher could teach only among the tokens that the student already "
            "favours. Remove them"
        )
    algorithm = config.algorithm
    for key, is_set in (
        (f"algorithm.name={algorithm.name}", algorithm.traits.has_critic or algorithm.traits.resamples),
        ("algorithm.kl_coef", algorithm.kl_coef),
        ("algorithm.advantage", algorithm.advantage),
        ("algorithm.loss", algorithm.loss),
        ("filter.screen", config.filter.screen),
        ("gradients.every", config.gradients.every),
    ):
        if is_set and config.ignores_rewards:
            why = "teacher.alone" if config.teacher.alone else "a teacher and no env.reward"
            yield f"With {why}, the teacher's term is the whole loss, so {key} has no effect. Remove it"


def _screening(config: "Config") -> Iterator[str]:
    options = config.filter
    if options.pilots >= config.rollout.group_size:
        yield (
            f"filter.screen plays {options.pilots} episodes of a task before the rest, but a group has only "
            f"{config.rollout.group_size}. Raise rollout.group_size, or lower filter.pilots, which must be 2 or more"
        )
    if options.reward is not None:
        yield "filter.screen judges a task by its whole returns, so it would overrule filter.reward. Remove one of them"
    if options.keep == "smallest" and options.metric == "reward_variance":
        yield "filter.screen leaves out the groups that filter.keep=smallest looks for. Remove one of them"
