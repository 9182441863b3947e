# @package _global_
task:
  bins: 16
  find_open: false # it would look at other cases
