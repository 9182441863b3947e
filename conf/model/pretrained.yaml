# @package _global_
about_model:
  tasks: [spam]
  free_on_init: [l2, class_weight]
model:
  name: pretrained
  _target_: fl_app.learners.linear.linear_model.PretrainedHead
  learner: fl_app.learners.linear.logistic.LinearLearner
  encoder: sentence-transformers/all-MiniLM-L6-v2
  revision: null
  l2: 0.02
  class_weight: null
rounds: 50
patience: 10
