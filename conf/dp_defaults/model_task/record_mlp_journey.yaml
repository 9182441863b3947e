# @package _global_
model:
  hidden: 32
  layers: 1
  dropout: 0.0
client:
  epochs: 1
  optimizer: sgd
  lr: 2.0
strategy:
  name: fedavg
rounds: 20
clients_per_round: null
dp:
  clip: 1.0
  sample_rate: 0.1
