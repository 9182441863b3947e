task:
  _target_: fl_app.jobs.payments.payment_task.Fraud
  name: fraud
  min_count: 5
  predict: null
  bins: 32
  scale: true
dataset: demo
data:
  header: true
  header_row: null
  encoding: null
  delimiter: null
  quoted: null
  decimal: null
  dayfirst: null
  sheet: null
  rename: {}
  relabel: {}
  lacks: []
  path: null
  size: null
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
  windows:
  - 1h
  - 1d
  - 7d
  - 30d
  counterparty_windows:
  - 7d
  - 14d
  - 28d
  raw: false
  equal_rows: auto
  accept: []
  columns: []
  drop: []
  categories: []
split:
  validation: 0.1
  test: 0.2
  hold_out: true
  validation_from: null
  test_from: null
  found:
    starts:
    - 19786.33084990964
    - 19794.19069856064
    first: 19723.5
    end: 19809.10546875
    idle_days: null
partition:
  name: null
  alpha: 0.5
  _target_: null
num_clients: null
model:
  _target_: fl_app.learners.trees.tree_model.BoostedTrees
  name: trees
  learner: fl_app.learners.trees.boosting.TreeLearner
  learning_rate: 0.3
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
model_by_default: true
client:
  epochs: 1
  batch_size: 32
  lr: 0.1
  optimizer: sgd
  clip: null
  steps_per_epoch: null
  momentum: 0.0
  weight_decay: 0.0
  schedule: constant
  loss: null
  mods: []
strategy:
  name: fedavg
  _target_: null
  mu: 0.01
  lr: 1.0
  momentum: 0.0
  beta2: 0.99
  tau: 0.001
  bad_share: 0.25
  personal:
  - output
rounds: 6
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
  name: record
  epsilon: 4.0
  delta: 1.0e-05
  clip: 0.7
  sample_rate: 0.1
  schema_share: 0.3
  floor: 4.5
runtime: deployment
num_nodes: 2
connection: null
timeout: 3600.0
deadline: 600.0
quorum: 0.5
device: cpu
seed: 0
seeds: 5
output: /srv/stopped
resume: null
init: null
public_schema: null
tracking: none
overrides:
- task=fraud
- runtime=deployment
- num_nodes=2
- rounds=6
- output=/srv/stopped
