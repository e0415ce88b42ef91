algorithm:
  name: rloo  # returns less the mean of their group's others
  entropy_coef: 0.001
