# @package _global_
dp:
  name: client
  epsilon: 4
patience: null # stopping early would need exact validation metrics
