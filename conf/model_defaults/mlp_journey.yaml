# @package _global_
model:
  hidden: 48
  dropout: 0.0
client:
  lr: 0.5
strategy:
  name: fedadam
  lr: 0.04
  momentum: 0.7
rounds: 100
clients_per_round: 256
