checkpoint:
  every: 2
collapse:
  every: 2
  samples: 4
env:
  data: sums.jsonl
  name: dataset
  reward: own.py:by_position
  tools:
  - own.py:add
eval:
  episodes: 2
  every: 2
  temperature: 0.1
model:
  name: model
output_dir: tool
rollout:
  group_size: 2
  max_tokens: 60
  max_turns: 2
  prompts: 2
  temperature: 0.1
train:
  lr: 0.0001
  steps: 2
