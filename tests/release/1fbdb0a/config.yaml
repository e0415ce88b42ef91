checkpoint:
  every: 2
collapse:
  every: 1
  samples: 4
env:
  name: lottery.py:Lottery
eval:
  episodes: 4
  every: 2
model:
  name: model
rollout:
  group_size: 3
  max_tokens: 6
  max_turns: 2
  prompts: 3
  think_budget: 4
train:
  lr: 0.001
  steps: 2
