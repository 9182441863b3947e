# @package _global_
model:
  hidden: 32
client:
  lr: 2.0
dp:
  clip: 1.0
