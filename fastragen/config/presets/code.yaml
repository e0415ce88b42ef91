# DeepCoder at the settings of the RAGEN-2 paper. It needs a GPU, bubblewrap and the `data` extra.
version: 1

model:
  name: Qwen/Qwen2.5-3B  # a Hub name or a folder

env:
  name: code
  data: agentica-org/DeepCoder-Preview-Dataset  # or a file in the format of HumanEval, MBPP or TACO
  subset: taco   # or primeintellect, lcbv5
  time_limit: 6  # seconds of CPU for a test

rollout:
  engine: auto
  prompts: 8       # tasks in a step
  group_size: 16   # episodes of each task
  max_turns: 1  # with more, a failing solution is told how it failed, and tries again
  max_tokens: 2048  # sampled in one turn
  env_timeout: 1800  # seconds; tests wait for a free core

filter:
  strategy: top_p  # train on the groups that hold...
  value: 0.9       # ...this share of the reward variance

algorithm:
  name: grpo  # or ppo, dr_grpo, dapo, rloo
  entropy_coef: 0.001

train:
  steps: 400
  lr: 1.0e-6
  mini_batch: 32      # episodes in one optimizer step
  token_budget: auto  # tokens in one forward pass; auto takes as many as fit
  early_stop: true    # by the paper's rules

eval:
  every: 10  # also before the first step and after the last
  episodes: 512
  temperature: 0.5

collapse:
  every: 5  # measure the mutual information at step 1, and then this often
  samples: 64

convention: paper  # or ragen, to compare with the curves of the authors' code
seed: 0
output_dir: runs/code
