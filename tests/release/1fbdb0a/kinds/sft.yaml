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
model:
  name: model
output_dir: sft
rollout:
  group_size: 2
  max_tokens: 6
  max_turns: 2
  prompts: 2
sft:
  data: chats.jsonl
train:
  lr: 0.0001
  mini_batch: 2
  steps: 2
