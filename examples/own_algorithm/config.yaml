model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env: {name: navigate}

algorithm:
  advantage: examples/own_algorithm/algorithm.py:rank
  loss: examples/own_algorithm/algorithm.py:leashed

rollout: {group_size: 8, max_turns: 2, max_tokens: 5, think_budget: 4}
train: {steps: 8, lr: 2.0e-5, mini_batch: 16, token_budget: 1024}
eval: {every: 8, episodes: 64}
checkpoint: {every: 0}
output_dir: runs/own_algorithm
