# A 135M model learns to walk to a goal in two turns. It takes a few minutes on a laptop's CPU.
version: 1

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub name or a folder

env:
  name: navigate  # or sokoban, countdown and others, or file.py:Class; the task's options go beside it

rollout:
  prompts: 8       # tasks in a step
  group_size: 8    # episodes of each task
  max_turns: 2
  max_tokens: 5    # sampled in one turn
  think_budget: 4  # after this many, </think><answer> is written for the model

filter:
  strategy: top_p  # train on the groups that hold...
  value: 0.9       # ...this share of the reward variance

algorithm:
  name: grpo

train:
  steps: 8
  lr: 2.0e-5
  mini_batch: 32      # episodes in one optimizer step
  token_budget: 1024  # tokens in one forward pass; lower it to save memory

eval:
  every: 8  # also before the first step and after the last
  episodes: 64

collapse:
  every: 4     # measure the mutual information at step 1, and then this often
  samples: 16

checkpoint:
  every: 0  # each takes 1.6 GB; Ctrl-C still saves one

seed: 0
output_dir: runs/quickstart
