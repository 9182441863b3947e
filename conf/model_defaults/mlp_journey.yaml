# @package _global_
model:
  hidden: 64
  dropout: 0.2
client:
  lr: 0.25
  steps_per_epoch: 128 # the server's step is small, however long a large client trains
strategy:
  name: fedadam
  lr: 0.006
  momentum: 0.8
  beta2: 0.999 # the first steps are then several times as large as the later ones
  tau: 5.0e-5 # small, so that the weights of rare activities and values move too
rounds: 600
patience: 50
clients_per_round: 256
