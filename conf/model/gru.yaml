# @package _global_
about_model:
  tasks: [spam]
  free_on_init: [dropout] # the model.* keys that a run with init= may change
model:
  name: gru
  _target_: fl_app.tasks.models.TextGRU
  embedding: 32
  hidden: 32
  dropout: 0.2
  pooling: max
client:
  optimizer: adam
  lr: 0.01
  clip: 5.0
rounds: 10
