version: 1
model:
  name: model
  device: auto
  dtype: auto
  chat_template: null
env:
  name: dataset
  data: sums.jsonl
  reward: own.py:by_position
  tools:
  - own.py:add
rollout:
  engine: auto
  format: auto
  template: {}
  tool_syntax: auto
  prompts: 2
  group_size: 2
  max_turns: 2
  max_tokens: 6
  think: true
  think_budget: null
  context_turns: null
  max_actions: null
  max_context: null
  max_active: 128
  temperature: 1.0
  invalid_penalty: 0.1
  env_timeout: 60.0
  outage_wait: 60.0
  save_every: 1
  max_logprob_gap: null
  cuda_graphs: true
  tensor_parallel: 1
  gpu_memory: 0.35
  vllm_sleep: auto
  vllm: {}
filter:
  strategy: top_p
  value: 0.9
  mass: linear
  include_zero: false
  metric: reward_variance
  keep: largest
  skip: 0.0
  extremes: null
  soft_weights: false
  loss_scale: none
  screen: false
  pilots: 4
  candidates: 4
algorithm:
  name: grpo
  advantage: null
  loss: null
  aggregation: token-mean
  clip_low: 0.2
  clip_high: 0.28
  dual_clip: 3.0
  entropy_coef: 0.0
  kl_coef: 0.0
  kl_estimator: k3
  kl_in: loss
  importance_cap: null
  credit: episode
  turn_gamma: 0.95
  turn_weight: 1.0
  gamma: 1.0
  lam: 1.0
  max_resamples: 3
train:
  steps: 2
  epochs: null
  lr: 0.0001
  lr_warmup: 0
  lr_schedule: constant
  lr_floor: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  mini_batch: 2
  token_budget: auto
  fuse_layers: auto
  kernels: auto
  activation_checkpointing: null
  early_stop: false
critic:
  lr: 1.0e-05
  warmup: 0
  value_clip: 0.5
lora:
  rank: null
  alpha: 64.0
  targets: null
  export: adapter
vision:
  train: false
  processor: {}
  max_images: 64
  cache_gib: 2.0
sft:
  data: chats.jsonl
  only_successes: false
  subset: null
  split: train
  skip_bad_rows: null
  image_column: null
eval:
  every: 2
  episodes: 2
  temperature: 0.5
  top_p: 1.0
  top_k: null
collapse:
  every: 0
  samples: 64
  alarm: warn
  window: 3
gradients:
  every: 0
  buckets: 6
log:
  tensorboard: false
  wandb: null
checkpoint:
  every: 2
  keep: 2
  allow_new_data: false
parallel:
  shard_size: null
  cpu_offload: false
  keep_gathered: auto
  timeout: 1800.0
convention: paper
seed: 0
output_dir: sft
