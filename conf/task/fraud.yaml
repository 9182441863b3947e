# @package _global_
task:
  name: fraud
  _target_: fl_app.jobs.payments.payment_task.Fraud
  predict: null # class or number; by default the label decides
  bins: 32768
  scale: true
default_model:
  plain: trees
  dp_record: trees
  dp_client: mlp
  network: mlp # for a setting that only a network uses
