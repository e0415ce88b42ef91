# run.py trains both models, and gives their folders.
model: {name: runs/distillation/student/model}
env: {name: sokoban, size: 5, max_moves: 6, view: grid}

rollout: {prompts: 16, group_size: 8, max_turns: 3, max_tokens: 12, max_active: 256, save_every: 0}
train: {steps: 150, lr: 3.0e-4, mini_batch: 128}
eval: {every: 25, episodes: 256}
collapse: {every: 25, samples: 64}
checkpoint: {every: 0}
