# @package _global_
task:
  name: spam
  _target_: fl_app.jobs.text.text_task.Spam
  min_count: 2
  max_words: null
  buckets: 1048576
  max_vocabulary: 100000
default_model:
  plain: linear
  dp_record: linear
  dp_client: linear
  network: gru # for a setting that only a network uses
