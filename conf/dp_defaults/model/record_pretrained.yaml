# @package _global_
rounds: 40
dp:
  clip: 0.5
