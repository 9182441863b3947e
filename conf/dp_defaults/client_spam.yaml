# @package _global_
dp:
  schema_share: 0.3
  floor: 3.75
