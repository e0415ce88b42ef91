algorithm:
  name: grpo  # returns standardized within each group
  entropy_coef: 0.001
