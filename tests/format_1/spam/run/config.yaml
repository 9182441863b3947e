task:
  _target_: fl_app.tasks.spam.Spam
  name: spam
  min_count: 2
  max_words: null
  buckets: 1048576
  max_vocabulary: 100000
dataset: demo
data:
  header: true
  encoding: null
  delimiter: null
  quoted: null
  decimal: null
  dayfirst: null
  sheet: null
  path: rows.csv
  size: null
  label: label
  positive: null
  classes: []
  text: text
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
  _target_: fl_app.tasks.models.TextGRU
  hidden: 4
  dropout: 0.2
  embedding: 4
  pooling: max
client:
  epochs: 1
  batch_size: 32
  lr: 0.01
  optimizer: adam
  clip: 5.0
strategy:
  name: fedavg
  mu: 0.01
  lr: 1.0
  momentum: 0.0
  beta2: 0.99
  tau: 0.001
  bad_share: 0.25
rounds: 3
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
output: run
resume: null
init: null
public_schema: null
tracking: none
overrides:
- task=spam
- data.path=rows.csv
- data.label=label
- data.text=text
- model.embedding=4
- model.hidden=4
- rounds=3
- output=run
