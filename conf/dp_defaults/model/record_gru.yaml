# @package _global_
task:
  buckets: 4096
  max_words: 48 # counting the lengths would spend budget
model:
  embedding: 16
  hidden: 16
  dropout: 0.0
client:
  optimizer: sgd
  lr: 2.0
rounds: 20
dp:
  clip: 2.0
  sample_rate: 0.125
