task:
  _target_: fl_app.jobs.text.text_task.Spam
  name: spam
  min_count: 2
  max_words: null
  buckets: 1024
  max_vocabulary: 100000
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
  path: /srv/rows.csv
  size: null
  label: label
  positive: null
  classes: []
  text: text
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
  columns:
  - links
  drop: []
  categories: []
split:
  validation: 0.1
  test: 0.2
  hold_out: true
  validation_from: null
  test_from: null
partition:
  name: null
  alpha: 0.5
  _target_: null
num_clients: 2
model:
  _target_: fl_app.learners.linear.linear_model.Linear
  name: linear
  learner: fl_app.learners.linear.logistic.LinearLearner
  l2: 0.02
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
rounds: 3
clients_per_round: null
eval_every: 1
select: loss
patience: 10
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
  name: none
  epsilon: null
  delta: 1.0e-05
  clip: 1.0
  sample_rate: 0.1
  schema_share: 0.3
  floor: 4.5
runtime: local
num_nodes: null
connection: null
timeout: 3600.0
deadline: 600.0
quorum: 0.5
device: cpu
seed: 0
seeds: 5
output: /srv/run
resume: null
init: null
public_schema: null
tracking: none
overrides:
- data.path=rows.csv
- rounds=3
- output=run
- task=spam
- data.label=label
- data.text=text
- num_clients=2
- task.buckets=1024
- data.columns=links
