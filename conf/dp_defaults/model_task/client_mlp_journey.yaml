# @package _global_
model:
  hidden: 32
strategy:
  lr: 0.03
rounds: 100
clients_per_round: 1000
