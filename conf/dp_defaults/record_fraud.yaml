# @package _global_
task:
  bins: 16
dp:
  schema_share: 0.3
  floor: 4.5
