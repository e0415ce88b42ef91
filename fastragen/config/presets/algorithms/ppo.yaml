algorithm:
  name: ppo  # GAE against a critic; at 3B it needs two 80 GB GPUs, or parallel.cpu_offload
  entropy_coef: 0.001
  gamma: 1.0
  lam: 1.0

critic:
  lr: 1.0e-5
  warmup: 0  # steps in which only the critic is trained
