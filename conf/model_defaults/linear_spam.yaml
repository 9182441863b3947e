# @package _global_
model:
  l2: 0.02 # a text's features have a norm of 1, so its weights must grow large
patience: 10 # the rounds before the optimum fit less noise, and are often the best
