# Fixed on the tuning seeds, before any reported run. docs/study.md gives the reasons.
version: 1

model:
  name: runs/study/sokoban_warm_start/model

env:
  name: bench.study.sokoban:Puzzles
  count: 2048
  size: 5
  max_moves: 6

rollout:
  prompts: 8
  group_size: 16
  max_turns: 3
  max_tokens: 12
  max_active: 256
  save_every: 0

algorithm:
  name: grpo

train:
  steps: 300
  lr: 1.0e-4
  mini_batch: 128  # so every arm takes one optimizer step for each batch

eval:
  every: 20
  episodes: 256

collapse:
  every: 20
  samples: 32

checkpoint:
  every: 0
