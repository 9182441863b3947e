# @package _global_
task:
  bins: 16
  find_open: false # it would look at other cases
  history: 4
dp:
  schema_share: 0.3
  floor: 4.5
