# @package _global_
dp:
  clip: 0.25
