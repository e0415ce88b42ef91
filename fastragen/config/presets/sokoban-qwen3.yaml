# Sokoban on Qwen3, for one 80 GB GPU. But for the model and the length of its reasoning, the settings are the paper's.
version: 1

model:
  name: Qwen/Qwen3-1.7B  # a Hub name or a folder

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
  think_budget: 360  # these models reason at length, so the reasoning is closed for them here
  max_context: 4096
  max_active: 64   # episodes in play at once; this model's keys and values are large

filter:
  strategy: top_p  # train on the groups that hold...
  value: 0.9       # ...this share of the reward variance

algorithm:
  name: grpo  # or ppo, dr_grpo, dapo, rloo
  entropy_coef: 0.001

train:
  steps: 400
  lr: 1.0e-6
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
output_dir: runs/sokoban-qwen3
