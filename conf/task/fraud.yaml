# @package _global_
task:
  name: fraud
  _target_: fl_app.tasks.fraud.Fraud
  bins: 32768
  scale: true
model:
  _target_: fl_app.tasks.models.MLP
  hidden: 64
  layers: 1
  activation: relu
  dropout: 0.1
client:
  lr: 0.25
rounds: 40
