algorithm:
  name: dapo  # groups with equal returns are dropped and replaced
  entropy_coef: 0.001
  max_resamples: 3  # further rounds of rollouts in one step, at most
