# @package _global_
task:
  name: journey
  _target_: fl_app.tasks.journey.Journey
  history: 4
  bins: 32768
model:
  _target_: fl_app.tasks.models.MLP
  hidden: 48
  layers: 1
  activation: relu
client:
  lr: 0.5
strategy:
  name: fedadam
  lr: 0.04
  momentum: 0.7
rounds: 100
clients_per_round: 256
