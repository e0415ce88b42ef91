model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct

env:
  name: examples/ball/task.py:Ball

vision:
  processor: {do_image_splitting: false}  # 64 tokens for an image, and not 1,088

rollout: {format: chat, prompts: 8, group_size: 16, max_turns: 1, max_tokens: 2}
train: {steps: 6, lr: 1.0e-5, mini_batch: 128, token_budget: 1024}
eval: {every: 6, episodes: 24}
collapse: {every: 3, samples: 16}
checkpoint: {every: 0}
output_dir: runs/ball
