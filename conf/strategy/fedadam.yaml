name: fedadam
lr: 0.03
momentum: 0.9
