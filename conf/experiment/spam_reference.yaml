# @package _global_
# A. Farias, PySyft tutorial on federated SMS spam.
defaults:
  - override /task: spam
  - override /dataset: sms
  - override /strategy: cyclic
task: {max_words: 30, min_count: 1}
model: {embedding: 50, hidden: 10, dropout: 0.2, pooling: last}
client: {optimizer: sgd, lr: 0.1, batch_size: 32, epochs: 1, clip: 5.0}
num_clients: 2
rounds: 15
