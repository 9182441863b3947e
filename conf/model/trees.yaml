# @package _global_
about_model:
  tasks: [fraud, journey]
  # The model.* keys that a run with init= may change.
  free_on_init:
    - learning_rate
    - max_depth
    - num_leaves
    - min_child_weight
    - min_split_gain
    - reg_alpha
    - reg_lambda
    - feature_fraction
    - subsample
    - class_weight
model:
  name: trees
  _target_: fl_app.learners.trees.tree_model.BoostedTrees
  learner: fl_app.learners.trees.boosting.TreeLearner
  learning_rate: 0.2
  max_depth: 10
  num_leaves: 128
  min_child_weight: 1.0
  min_split_gain: 0.0
  reg_alpha: 0.0
  reg_lambda: 2.0
  feature_fraction: 0.5
  subsample: null
  max_bin: 255
  monotone_constraints: null
  class_weight: null
rounds: 135
patience: 20
