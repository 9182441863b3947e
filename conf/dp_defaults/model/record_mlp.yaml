# @package _global_
model:
  hidden: 16
  dropout: 0.0
client:
  lr: 0.5
strategy:
  name: fedavg
rounds: 20
clients_per_round: null
dp:
  clip: 4.0
