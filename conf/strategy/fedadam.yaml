name: fedadam
lr: 0.02
momentum: 0.7
