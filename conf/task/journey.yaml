# @package _global_
task:
  name: journey
  _target_: fl_app.jobs.journeys.journey_task.Journey
  predict: next
  outcome: null
  ends: []
  find_open: true
  idle_days: null
  inputs: full
  history: 4
  max_activities: 500
  bins: 32768
default_model:
  plain: mlp
  dp_record: mlp
  dp_client: mlp
  network: mlp # for a setting that only a network uses
