# @package _global_
model: # small trees, since each node holds a value for each of many classes
  max_depth: 7
  num_leaves: 32
  feature_fraction: 0.25
rounds: 300
