checkpoint:
  every: 2
collapse:
  every: 2
  samples: 4
env:
  data: rows.jsonl
  name: dataset
  reward: own.py:by_position
eval:
  episodes: 2
  every: 2
filter:
  pilots: 2
  screen: true
model:
  name: model
output_dir: screened
rollout:
  group_size: 3
  max_tokens: 6
  max_turns: 2
  prompts: 2
train:
  lr: 0.0001
  steps: 2
