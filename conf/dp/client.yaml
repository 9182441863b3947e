# @package _global_
dp:
  name: client
patience: null # stopping early would need exact validation metrics
