algorithm:
  name: ppo  # GAE against a critic
  entropy_coef: 0.001
  gamma: 1.0
  lam: 1.0

critic:
  lr: 1.0e-5
  warmup: 0  # steps in which only the critic is trained
