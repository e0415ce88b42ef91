"""The keys of RAGEN's, verl's and TRL's configs, and ours that do the same, for the message about an unknown key."""

_DRAFTS = "rollout.drafts, which guesses from the episodes' text and needs no draft model"
_OURS = {
    "model_path": "model.name",
    "actor_rollout_ref.model.path": "model.name",
    "actor_rollout_ref.model.lora_rank": "lora.rank",
    "actor_rollout_ref.model.lora_alpha": "lora.alpha",
    "actor_rollout_ref.model.target_modules": "lora.targets",
    "actor_rollout_ref.model.enable_gradient_checkpointing": "train.activation_checkpointing",
    "lora.target_modules": "lora.targets",
    "data.train_files": "env.data",
    "data.val_files": "env.val_data",
    "data.prompt_key": "env.question_column",
    "data.image_key": "env.image_column",
    "data.seed": "seed",
    "data.train_batch_size": "rollout.prompts",
    "data.max_response_length": "rollout.max_tokens",
    "data.max_prompt_length": "rollout.max_context, which also counts the replies",
    "reward.custom_reward_function.path": "env.reward",
    "reward.custom_reward_function.name": "env.reward",
    "reward.custom_reward_function.reward_kwargs": "env.reward.kwargs",
    "data.apply_chat_template_kwargs": "rollout.template",
    "actor_rollout_ref.model.custom_chat_template": "model.chat_template",
    "actor_rollout_ref.rollout.multi_turn.tool_config_path": "env.tools, which takes functions",
    "actor_rollout_ref.rollout.multi_turn.function_tool_path": "env.tools",
    "actor_rollout_ref.rollout.multi_turn.format": "rollout.tool_syntax",
    "es_manager.train.env_groups": "rollout.prompts",
    "es_manager.train.group_size": "rollout.group_size",
    "es_manager.train.env_configs.tags": "env.name",
    "es_manager.train.env_configs.n_groups": "env.weights",
    "es_manager.val.env_groups": "eval.episodes",
    "es_manager.format_penalty": "rollout.invalid_penalty",
    "agent_proxy.max_turn": "rollout.max_turns",
    "agent_proxy.max_actions_per_turn": "rollout.max_actions",
    "agent_proxy.max_context_window": "rollout.context_turns",
    "agent_proxy.context_window_mode": "rollout.context_turns",
    "agent_proxy.enable_think": "rollout.think",
    "agent_proxy.use_turn_scores": "algorithm.credit",
    "actor_rollout_ref.rollout.name": "rollout.engine",
    "actor_rollout_ref.rollout.n": "rollout.group_size",
    "actor_rollout_ref.rollout.temperature": "rollout.temperature",
    "actor_rollout_ref.rollout.response_length": "rollout.max_tokens",
    "actor_rollout_ref.rollout.max_model_len": "rollout.max_context",
    "actor_rollout_ref.rollout.max_num_seqs": "rollout.max_active",
    "actor_rollout_ref.rollout.gpu_memory_utilization": "rollout.gpu_memory",
    "actor_rollout_ref.rollout.tensor_model_parallel_size": "rollout.tensor_parallel",
    "actor_rollout_ref.rollout.enforce_eager": "rollout.vllm.enforce_eager",
    "actor_rollout_ref.model.mtp.enable_rollout": _DRAFTS,
    "actor_rollout_ref.model.mtp.num_speculative_tokens": _DRAFTS,
    "actor_rollout_ref.model.mtp.speculative_num_draft_tokens": _DRAFTS,
    "actor_rollout_ref.rollout.val_kwargs.temperature": "eval.temperature",
    "actor_rollout_ref.rollout.val_kwargs.top_p": "eval.top_p",
    "actor_rollout_ref.rollout.val_kwargs.top_k": "eval.top_k",
    "actor_rollout_ref.rollout.val_kwargs.n": "eval.samples",
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns": "rollout.max_turns",
    "actor_rollout_ref.rollout.rollout_filter_strategy": "filter.strategy",
    "actor_rollout_ref.rollout.rollout_filter_value": "filter.value",
    "actor_rollout_ref.rollout.rollout_filter_ratio": "filter.value",
    "actor_rollout_ref.rollout.rollout_filter_metric": "filter.metric",
    "actor_rollout_ref.rollout.rollout_filter_type": "filter.keep",
    "actor_rollout_ref.rollout.rollout_filter_include_zero": "filter.include_zero",
    "actor_rollout_ref.rollout.rollout_filter_top_p_prob_mode": "filter.mass",
    "actor_rollout_ref.rollout.rollout_filter_empty_stop_steps": "train.early_stop",
    "actor_rollout_ref.actor.filter_loss_scaling": "filter.loss_scale",
    "actor_rollout_ref.actor.optim.lr": "train.lr",
    "actor_rollout_ref.actor.optim.lr_warmup_steps": "train.lr_warmup",
    "actor_rollout_ref.actor.optim.betas": "train.betas",
    "actor_rollout_ref.actor.optim.weight_decay": "train.weight_decay",
    "actor_rollout_ref.actor.grad_clip": "train.max_grad_norm",
    "actor_rollout_ref.actor.ppo_mini_batch_size": "train.mini_batch, which counts episodes and not prompts",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": "train.token_budget, which counts tokens",
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": "train.token_budget",
    "micro_batch_size_per_gpu": "train.token_budget, which counts tokens",
    "actor_rollout_ref.actor.clip_ratio": "algorithm.clip_low and algorithm.clip_high",
    "actor_rollout_ref.actor.clip_ratio_low": "algorithm.clip_low",
    "actor_rollout_ref.actor.clip_ratio_high": "algorithm.clip_high",
    "actor_rollout_ref.actor.clip_ratio_c": "algorithm.dual_clip",
    "actor_rollout_ref.actor.entropy_coeff": "algorithm.entropy_coef",
    "actor_rollout_ref.actor.loss_agg_mode": "algorithm.aggregation",
    "actor_rollout_ref.actor.use_kl_loss": "algorithm.kl_coef",
    "actor_rollout_ref.actor.kl_loss_coef": "algorithm.kl_coef",
    "actor_rollout_ref.actor.kl_loss_type": "algorithm.kl_estimator",
    "actor_rollout_ref.actor.fsdp_config.param_offload": "parallel.cpu_offload",
    "actor_rollout_ref.actor.fsdp_config.optimizer_offload": "parallel.cpu_offload",
    "actor_rollout_ref.actor.fsdp_config.fsdp_size": "parallel.shard_size",
    "algorithm.adv_estimator": "algorithm.name",
    "actor_rollout_ref.actor.policy_loss.loss_mode": "algorithm.loss",
    "actor_rollout_ref.actor.optim.lr_scheduler_type": "train.lr_schedule",
    "actor_rollout_ref.actor.optim.min_lr_ratio": "train.lr_floor",
    "trainer.total_epochs": "train.epochs",
    "algorithm.norm_adv_by_std_in_grpo": "algorithm.name=dr_grpo to turn it off",
    "algorithm.filter_groups.enable": "algorithm.name=dapo",
    "algorithm.filter_groups.max_num_gen_batches": "algorithm.max_resamples, which does not count the first batch",
    "algorithm.use_kl_in_reward": "algorithm.kl_in=reward",
    "algorithm.rollout_correction.rollout_is_threshold": "algorithm.importance_cap",
    "algorithm.kl_penalty": "algorithm.kl_estimator",
    "algorithm.kl_ctrl.kl_coef": "algorithm.kl_coef, with algorithm.kl_in=reward",
    "algorithm.high_level_gamma": "algorithm.turn_gamma",
    "algorithm.bi_level_gae": "algorithm.credit",
    "algorithm.soft_advantage_reweight": "filter.soft_weights",
    "critic.optim.lr": "critic.lr",
    "critic.cliprange_value": "critic.value_clip",
    "trainer.critic_warmup": "critic.warmup",
    "trainer.total_training_steps": "train.steps",
    "trainer.test_freq": "eval.every",
    "trainer.save_freq": "checkpoint.every",
    "trainer.max_actor_ckpt_to_keep": "checkpoint.keep",
    "trainer.default_local_dir": "output_dir",
    "trainer.experiment_name": "output_dir",
    "trainer.project_name": "log.wandb",
    "trainer.logger": "log.wandb or log.tensorboard",
    "trainer.n_gpus_per_node": "--nproc",
    "trainer.nnodes": "torchrun's --nnodes",
    "trainer.resume_mode": "--resume",
    "collapse_detection.compute_freq": "collapse.every",
    "collapse_detection.num_samples": "collapse.samples",
    # TRL's
    "reward_funcs": "env.reward",
    "reward_weights": "env.reward.NAME.weight",
    "environment_factory": "env.factory, with env.name=trl",
    "chat_template_kwargs": "rollout.template",
    "num_generations": "rollout.group_size",
    "num_generations_eval": "eval.samples",
    "max_completion_length": "rollout.max_tokens",
    "max_tool_calling_iterations": "rollout.max_turns, which also counts the last reply",
    "learning_rate": "train.lr",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "warmup_steps": "train.lr_warmup",
    "generation_batch_size": "rollout.prompts, which counts groups",
    "per_device_train_batch_size": "train.mini_batch for an optimizer step, and train.token_budget for a pass",
    "gradient_accumulation_steps": "train.mini_batch",
    "gradient_checkpointing": "train.activation_checkpointing",
    "beta": "algorithm.kl_coef",
    "epsilon": "algorithm.clip_low and algorithm.clip_high",
    "delta": "algorithm.dual_clip",
    "epsilon_high": "algorithm.clip_high",
    "loss_type": "algorithm.aggregation or algorithm.loss",
    "scale_rewards": "algorithm.name=dr_grpo to turn it off",
    "importance_sampling_level": "algorithm.loss=gspo",
    "use_vllm": "rollout.engine",
    "vllm_gpu_memory_utilization": "rollout.gpu_memory",
    "vllm_tensor_parallel_size": "rollout.tensor_parallel",
    "vllm_max_model_length": "rollout.max_context",
    "data_seed": "seed",
    "resume_from_checkpoint": "--resume",
    "save_total_limit": "checkpoint.keep",
    "eval_steps": "eval.every",
    "save_steps": "checkpoint.every",
    "report_to": "log.wandb or log.tensorboard",
}
# Keys that suggest themselves, and whose last word we use for something else.
_GUESSES = {
    **dict.fromkeys(("eval.num_samples", "eval.n", "eval.group_size"), "eval.samples"),
    **dict.fromkeys(("rollout.samples", "rollout.num_samples", "train.samples"), "rollout.group_size"),
    "eval.data": "env.val_data",
    "train.data": "env.data",
    "critic.learning_rate": "critic.lr",
    "critic.model_path": "nothing in its place: the critic starts from model.name",
    "critic.strategy": "nothing in its place: several ranks always shard with FSDP2",
}
_REPEATS = ("ppo_epochs", "num_iterations")
_OF_THE_ENGINE = ("", "rollout", "actor_rollout_ref.rollout.engine_kwargs.vllm")
# Under these, another trainer's name means what it means there. Under a reward model or a teacher it would not.
_OF_THE_POLICY = ("model", "rollout", "algorithm", "train", "critic", "lora", "checkpoint")


def hints(key: str, value: object) -> list[str]:
    """Return what to use in place of an unknown key, or else in place of the keys under it."""
    if hint := _hint(key.lstrip("+")):  # Hydra's mark for a key that is added
        return [hint]
    inner = value.items() if isinstance(value, dict) else ()
    return [hint for name, setting in inner for hint in hints(f"{key}.{name}", setting)]


def _hint(key: str) -> str | None:
    section, _, name = key.rpartition(".")
    if name in _REPEATS:
        return f"Another trainer's {key} has no counterpart: each batch of rollouts is trained on once."
    if name in ("top_p", "top_k", "min_p") and section in ("", "train", "rollout", "actor_rollout_ref.rollout"):
        return "Use rollout.top_p or rollout.top_k." if name == "min_p" else f"Use rollout.{name}."
    if name == "speculative_config" and section in _OF_THE_ENGINE:  # vLLM's, which verl and TRL's server pass on
        return f"Use {_DRAFTS}, or for vLLM's own rollout.vllm.speculative_config."
    if key in _GUESSES:
        return f"Use {_GUESSES[key]}."
    # A key may be given by its end, as in `rollout.n`. A lone word, such as `lr`, may mean anything.
    for ending in [key, name] if section in _OF_THE_POLICY and "_" in name else [key]:
        matches = {ours for theirs, ours in _OURS.items() if f".{theirs}".endswith(f".{ending}")}
        if len(matches) == 1 and ("." in ending or "_" in ending or ending in _OURS):
            return f"For another trainer's {key}, use {matches.pop()}."
    return None
