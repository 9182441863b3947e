# @package _global_
task:
  buckets: 4096
  max_words: 48 # counting the lengths would spend budget
model:
  embedding: 16
  hidden: 16
  pooling: max
  dropout: 0.0
client:
  epochs: 1
  batch_size: 32
  optimizer: sgd
  lr: 0.5
strategy:
  name: fedadam
  lr: 0.04
  momentum: 0.7
  beta2: 0.99
  tau: 0.001
rounds: 50
clients_per_round: 400
dp:
  clip: 0.3
