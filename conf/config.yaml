# Later entries win: a task's and a model's defaults yield to a chosen group, and both to an explicit value.
# docs/settings.md explains every key.
defaults:
  - _self_
  - task: fraud
  - model: null # if none is given, the task's default_model names it
  - optional model_defaults: ${model}_${task}
  - dataset: demo
  - dp: none
  - optional dp_defaults: ${dp}_${task}
  - optional dp_defaults/model: ${dp}_${model}
  - optional dp_defaults/model_task: ${dp}_${model}_${task}
  - partition: null
  - strategy: null
  - experiment: null

task:
  min_count: 5

data:
  path: null
  size: null
  header: true
  header_row: null
  encoding: null
  delimiter: null
  quoted: null
  decimal: null
  dayfirst: null
  sheet: null
  rename: null
  relabel: null
  lacks: []
  accept: []
  label: null
  positive: null
  classes: []
  text: null
  case: null
  activity: null
  order: null
  lifecycle: null
  cutoff: null
  attributes: []
  client: null
  time: null
  time_unit: null
  group: null
  split: null
  weight: null
  baseline: null
  segment: null
  entity: null
  amount: null
  counterparty: null
  label_delay: null
  windows: [1h, 1d, 7d, 30d]
  counterparty_windows: [7d, 14d, 28d]
  raw: false
  equal_rows: auto
  columns: []
  drop: []
  categories: []

split:
  validation: 0.1
  test: 0.2
  validation_from: null
  test_from: null

partition:
  name: null
  alpha: 0.5
  _target_: null
num_clients: null

model:
  name: network
  learner: fl_app.learners.network.network_learner.NetworkLearner
  hidden: 32
  dropout: 0.0

client:
  epochs: 1
  batch_size: 32
  steps_per_epoch: null
  lr: 0.1
  optimizer: sgd
  clip: null
  momentum: 0.0
  weight_decay: 0.0
  schedule: constant
  loss: null
  mods: []

strategy:
  name: fedavg
  mu: 0.01
  lr: 1.0
  momentum: 0.0
  beta2: 0.99
  tau: 0.001
  bad_share: 0.25
  personal: [output]
  _target_: null

rounds: 20
clients_per_round: null
eval_every: 1
select: loss
patience: null
refit: false
target: null
threshold:
  alert_rate: null
  false_positive_rate: null
  review_cost: null

stragglers: 0.0
dropouts: 0.0
attack:
  share: 0.0
  kind: scale
  scale: -10.0

share_risk: false
secure_sum: null
dp:
  epsilon: null
  delta: 1.0e-5
  clip: 1.0
  sample_rate: 0.1
  schema_share: 0.3
  floor: 4.5

runtime: local
num_nodes: null
connection: null
timeout: 3600
deadline: 600
quorum: 0.5
device: cpu

seed: 0
seeds: 5
output: null
resume: null
init: null
public_schema: null
tracking: none
