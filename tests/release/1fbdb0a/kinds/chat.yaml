checkpoint:
  every: 2
collapse:
  every: 2
  samples: 4
env:
  data: rows.jsonl
  name: dataset
  reward:
    judge:
      function: own.py:by_position
      kwargs:
        api_key: sk-as-a-release-stored-it
      weight: 0.5
eval:
  episodes: 2
  every: 2
model:
  name: model
output_dir: chat
rollout:
  group_size: 2
  max_tokens: 6
  max_turns: 2
  prompts: 2
train:
  lr: 0.0001
  steps: 2
