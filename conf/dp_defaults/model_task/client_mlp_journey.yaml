# @package _global_
model:
  hidden: 32
  layers: 1
  dropout: 0.0
client:
  epochs: 1
  batch_size: 32
  optimizer: sgd
  lr: 0.5
strategy:
  name: fedadam
  lr: 0.03
  momentum: 0.7
  beta2: 0.99
  tau: 0.001
rounds: 100
clients_per_round: 1000
dp:
  clip: 0.3
