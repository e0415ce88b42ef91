# Sokoban from images, as in Table 4 of the RAGEN-2 paper. It needs a GPU, and the vision extra.
# The paper gives no settings for these runs. These are from the scripts of VAGEN, by the same authors.
version: 1

model:
  name: Qwen/Qwen2.5-VL-3B-Instruct

env:
  name: sokoban
  view: image  # or both, for the paper's row with text

rollout:
  engine: auto
  prompts: 32      # tasks in a step
  group_size: 8    # episodes of each task
  max_turns: 5
  max_tokens: 512  # sampled in one turn

filter:
  strategy: top_p   # train on the groups that hold...
  value: 0.9        # ...this share of the reward variance
  loss_scale: sqrt  # of the share of episodes that are kept

algorithm:
  name: grpo
  entropy_coef: 0

vision:
  train: false  # the encoder is frozen, so each distinct image is encoded once

train:
  steps: 400
  lr: 1.0e-6
  mini_batch: 32  # episodes in one optimizer step

eval:
  every: 10  # also before the first step and after the last
  episodes: 512
  temperature: 0.5

collapse:
  every: 5  # measure the mutual information at step 1, and then this often
  samples: 64

seed: 0
output_dir: runs/sokoban-vl
