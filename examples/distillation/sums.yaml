# run.py trains both models, and gives their folders.
model: {name: runs/distillation/student/model}
env: {name: examples/distillation/task.py:Sums}

rollout: {prompts: 24, group_size: 4, max_turns: 1, max_tokens: 8, save_every: 0}
train: {steps: 300, lr: 1.0e-3, lr_warmup: 5, lr_schedule: cosine, mini_batch: 32}
eval: {every: 100, episodes: 512}
collapse: {every: 100, samples: 64}
checkpoint: {every: 0}
