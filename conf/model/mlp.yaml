# @package _global_
about_model:
  tasks: [fraud, journey]
  free_on_init: [dropout] # the model.* keys that a run with init= may change
model:
  name: mlp
  _target_: fl_app.tasks.models.MLP
  hidden: 64
  layers: 1
  activation: relu
  dropout: 0.1
client:
  lr: 0.25
rounds: 40
