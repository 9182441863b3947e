# @package _global_
# Li et al., Federated Optimization in Heterogeneous Networks (MLSys 2020), Synthetic(1,1).
defaults:
  - override /task: fraud
  - override /dataset: fedprox_synthetic
  - override /strategy: fedprox
task: {scale: false}
model: {hidden: 0, dropout: 0.0}
client: {optimizer: sgd, lr: 0.01, batch_size: 10, epochs: 20, clip: null}
strategy: {mu: 1.0}
rounds: 100
clients_per_round: 10
stragglers: 0.9
select: accuracy
