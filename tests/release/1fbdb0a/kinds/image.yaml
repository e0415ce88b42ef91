checkpoint:
  every: 2
collapse:
  every: 2
  samples: 4
env:
  data: pictures.jsonl
  name: dataset
  reward: own.py:by_position
eval:
  episodes: 2
  every: 2
model:
  name: seeing
output_dir: image
rollout:
  group_size: 2
  max_tokens: 6
  max_turns: 2
  prompts: 2
train:
  lr: 0.0001
  steps: 2
