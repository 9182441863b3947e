# @package _global_
dp:
  name: record
  epsilon: 4
patience: null # stopping early would need exact validation metrics
