# @package _global_
# City of Helsinki, federated customer journeys, on generated data of the same design.
defaults:
  - override /task: journey
  - override /strategy: fedrmsprop
task: {history: 1, inputs: basic, find_open: false}
model: {hidden: 48, layers: 1, activation: none, dropout: 0.0}
client: {optimizer: rmsprop, lr: 0.02, batch_size: 32, epochs: 20, clip: null}
strategy: {lr: 1.0, beta2: 0.9, tau: 1.0e-7} # the decay and epsilon are Keras's defaults
rounds: 50
patience: null
clients_per_round: 32
