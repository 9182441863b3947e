# @package _global_
task:
  bins: 16
