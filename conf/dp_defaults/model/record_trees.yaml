# @package _global_
model:
  max_depth: 4
rounds: 40
