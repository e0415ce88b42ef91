# Fixed on the tuning seeds, before any reported run. docs/study.md gives the reasons.
version: 1

model:
  name: runs/study/warm_start

env:
  name: frozen_lake
  view: grid

rollout:
  prompts: 16
  group_size: 8
  max_turns: 1
  max_actions: 8
  max_tokens: 24
  save_every: 5

algorithm:
  name: dr_grpo
  entropy_coef: 0.025

train:
  steps: 100
  lr: 4.0e-4

eval:
  every: 20
  episodes: 256

collapse:
  every: 5
  samples: 32

checkpoint:
  every: 0
