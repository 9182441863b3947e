# @package _global_
# Sherpa.ai notebook on horizontal fraud detection; Bank Marketing stands in for its file.
defaults:
  - override /task: fraud
  - override /dataset: bank_marketing
  - override /strategy: fedavg
model: {hidden: 7, layers: 1, activation: relu, dropout: 0.0}
client: {optimizer: sgd, lr: 0.001, batch_size: 32, epochs: 10, clip: null}
num_clients: 2
rounds: 10
seeds: 10
