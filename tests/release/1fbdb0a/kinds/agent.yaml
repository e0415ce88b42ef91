checkpoint:
  every: 2
collapse:
  every: 2
  samples: 4
env:
  data: rows.jsonl
  limit_reward: -1
  name: agent
  run: own.py:agent
eval:
  episodes: 2
  every: 2
model:
  name: model
output_dir: agent
rollout:
  group_size: 2
  max_tokens: 6
  max_turns: 2
  prompts: 2
train:
  lr: 0.0001
  steps: 2
