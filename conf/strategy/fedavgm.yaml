name: fedavgm
lr: 1.0
momentum: 0.7
