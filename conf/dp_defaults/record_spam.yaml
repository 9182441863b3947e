# @package _global_
dp:
  floor: 3.75
