# Sokoban on one 24 GB GPU, by training LoRA adapters. It needs the `lora` extra, and is faster with `vllm`.
version: 1

model:
  name: Qwen/Qwen2.5-3B-Instruct  # a Hub name or a folder

env:
  name: sokoban
  size: 6
  boxes: 1
  view: both  # or grid, or coordinates

rollout:
  engine: auto
  prompts: 8       # tasks in a step
  group_size: 16   # episodes of each task
  max_turns: 5
  max_tokens: 400  # sampled in one turn
  max_context: 4096
  max_active: 32   # episodes in play at once

filter:
  strategy: top_p  # train on the groups that hold...
  value: 0.9       # ...this share of the reward variance

algorithm:
  name: grpo  # or dr_grpo, dapo, rloo; a critic would not fit
  importance_cap: 2  # the engine's bf16 weights round small adapters away, so it samples a little off-policy
  entropy_coef: 0.001

lora:
  rank: 32
  alpha: 64
  export: adapter  # or merged

train:
  steps: 400
  lr: 1.0e-5
  mini_batch: 32      # episodes in one optimizer step
  token_budget: auto  # tokens in one forward pass; auto takes as many as fit
  early_stop: true    # by the paper's rules

eval:
  every: 10  # also before the first step and after the last
  episodes: 512
  temperature: 0.5

collapse:
  every: 5  # measure the mutual information at step 1, and then this often
  samples: 64

convention: paper  # or ragen, to compare with the curves of the authors' code
seed: 0
output_dir: runs/sokoban-24gb
