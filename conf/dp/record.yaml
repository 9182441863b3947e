# @package _global_
dp:
  name: record
patience: null # stopping early would need exact validation metrics
