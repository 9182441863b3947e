# @package _global_
about_model:
  tasks: [spam, fraud, journey]
  free_on_init: [l2, class_weight]
model:
  name: linear
  _target_: fl_app.learners.linear.linear_model.Linear
  learner: fl_app.learners.linear.logistic.LinearLearner
  l2: 1.0
  class_weight: null
rounds: 50
