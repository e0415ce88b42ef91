algorithm:
  name: dr_grpo  # returns less their group's mean, summed over tokens
  entropy_coef: 0.001
