# @package _global_
task:
  name: spam
  _target_: fl_app.tasks.spam.Spam
  min_count: 2
  max_words: null
  buckets: 1048576
  max_vocabulary: 100000
model:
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
