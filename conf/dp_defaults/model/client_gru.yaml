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
  lr: 0.5
strategy:
  name: fedadam
  lr: 0.04
  momentum: 0.7
rounds: 50
clients_per_round: 400
dp:
  clip: 0.3
