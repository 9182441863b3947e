# @package _global_
model:
  hidden: 16
  dropout: 0.0
client:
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
