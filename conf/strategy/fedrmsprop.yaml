name: fedrmsprop
lr: 0.01
