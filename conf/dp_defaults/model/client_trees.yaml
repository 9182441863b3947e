# @package _global_
task:
  bins: 32
model:
  learning_rate: 0.3
rounds: 40
dp:
  clip: 0.7
