checkpoint:
  every: 2
collapse:
  every: 0
env:
  name: lottery.py:Lottery
eval:
  every: 0
model:
  name: model
rollout:
  group_size: 3
  max_tokens: 6
  max_turns: 2
  prompts: 3
  save_every: 0
  think_budget: 4
train:
  lr: 0.001
  steps: 2
