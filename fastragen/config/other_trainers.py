"""The keys of RAGEN's, verl's and TRL's configs, and ours that do the same, for the message about an unknown key."""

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
    "data.train_batch_size": "rollout.prompts",
    "data.max_response_length": "rollout.max_tokens",
    "data.max_prompt_length": "rollout.max_context",
    "custom_reward_function.path": "env.reward",
    "custom_reward_function.name": "env.reward",
    "custom_reward_function.reward_kwargs": "env.reward.kwargs",
    "data.apply_chat_template_kwargs": "rollout.template",
    "actor_rollout_ref.model.custom_chat_template": "model.chat_template",
    "actor_rollout_ref.rollout.multi_turn.tool_config_path": "env.tools",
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
    "actor_rollout_ref.rollout.enforce_eager": "rollout.vllm",
    "actor_rollout_ref.rollout.val_kwargs.temperature": "eval.temperature",
    "actor_rollout_ref.rollout.val_kwargs.top_p": "eval.top_p",
    "actor_rollout_ref.rollout.val_kwargs.top_k": "eval.top_k",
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
    "actor_rollout_ref.actor.ppo_mini_batch_size": "train.mini_batch",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": "train.token_budget",
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": "train.token_budget",
    "micro_batch_size_per_gpu": "train.token_budget",
    "actor_rollout_ref.actor.clip_ratio": "algorithm.clip_low",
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
    "algorithm.norm_adv_by_std_in_grpo": "algorithm.name=dr_grpo",
    "algorithm.filter_groups.enable": "algorithm.name=dapo",
    "algorithm.filter_groups.max_num_gen_batches": "algorithm.max_resamples",
    "algorithm.use_kl_in_reward": "algorithm.kl_in",
    "algorithm.kl_penalty": "algorithm.kl_estimator",
    "algorithm.kl_ctrl.kl_coef": "algorithm.kl_coef",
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
    "max_completion_length": "rollout.max_tokens",
    "max_tool_calling_iterations": "rollout.max_turns",
    "learning_rate": "train.lr",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "warmup_steps": "train.lr_warmup",
    "generation_batch_size": "rollout.prompts, which counts groups",
    "per_device_train_batch_size": "train.mini_batch for an optimizer step, and train.token_budget for a pass",
    "gradient_accumulation_steps": "train.mini_batch",
    "gradient_checkpointing": "train.activation_checkpointing",
    "beta": "algorithm.kl_coef",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "loss_type": "algorithm.aggregation or algorithm.loss",
    "scale_rewards": "algorithm.name=dr_grpo",
    "importance_sampling_level": "algorithm.loss=gspo",
    "use_vllm": "rollout.engine",
    "vllm_gpu_memory_utilization": "rollout.gpu_memory",
    "vllm_tensor_parallel_size": "rollout.tensor_parallel",
    "eval_steps": "eval.every",
    "save_steps": "checkpoint.every",
    "report_to": "log.wandb or log.tensorboard",
}
_REPEATS = ("ppo_epochs", "num_iterations")


def known_keys(key: str, value: object) -> list[str]:
    """Return an unknown key, or else the keys under it, as far as there is `advice` for them."""
    if _is_a_repeat(key) or _translate(key):
        return [key]
    inner = value.items() if isinstance(value, dict) else ()
    return [known for name, setting in inner for known in known_keys(f"{key}.{name}", setting)]


def advice(key: str) -> str:
    if _is_a_repeat(key):
        return f"Another trainer's {key} has no counterpart: each batch of rollouts is trained on once."
    return f"For another trainer's {key}, use {_translate(key)}."


def _is_a_repeat(key: str) -> bool:
    return key.lstrip("+").rpartition(".")[2] in _REPEATS


def _translate(key: str) -> str | None:
    """Look up a whole key, or else its end, as in `rollout.n` and `train.ppo_mini_batch_size`."""
    key = key.lstrip("+")  # Hydra's mark for a key that is added
    name = key.rpartition(".")[2]
    endings = [key, name] if "_" in name else [key]  # a lone word may mean anything
    for ending in endings:
        matches = {ours for theirs, ours in _OURS.items() if f".{theirs}".endswith(f".{ending}")}
        if len(matches) == 1:
            return matches.pop()
    return None
