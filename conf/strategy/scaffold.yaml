name: scaffold
lr: 1.0
