task:
  _target_: fl_app.tasks.fraud.Fraud
  name: fraud
  min_count: 5
  bins: 16
  scale: true
dataset: demo
data:
  header: true
  encoding: null
  delimiter: null
  quoted: null
  decimal: null
  dayfirst: null
  sheet: null
  path: null
  size: null
  label: null
  positive: null
  classes:
  - '0'
  - '1'
  text: null
  case: null
  activity: null
  order: null
  attributes: []
  client: null
  time: null
  group: null
  columns: []
  drop: []
  categories: []
split:
  validation: 0.1
  test: 0.2
partition:
  name: null
  alpha: 0.5
num_clients: null
model:
  _target_: fl_app.tasks.models.MLP
  hidden: 16
  dropout: 0.0
  layers: 1
  activation: relu
client:
  epochs: 1
  batch_size: 32
  lr: 0.5
  optimizer: sgd
  clip: null
strategy:
  name: fedavg
  mu: 0.01
  lr: 1.0
  momentum: 0.0
  beta2: 0.99
  tau: 0.001
  bad_share: 0.25
rounds: 6
clients_per_round: null
eval_every: 1
select: loss
patience: null
target: null
threshold:
  alert_rate: null
  false_positive_rate: null
stragglers: 0.0
dropouts: 0.0
attack:
  share: 0.0
  kind: scale
  scale: -10.0
secure_sum: null
dp:
  name: record
  epsilon: 4.0
  delta: 1.0e-05
  clip: 4.0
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
output: run
resume: null
init: null
public_schema: null
tracking: none
overrides:
- task=fraud
- runtime=deployment
- num_nodes=2
- rounds=6
- dp=record
- dp.epsilon=4
- data.classes=0,1
- output=run
