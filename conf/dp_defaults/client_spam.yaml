# @package _global_
task:
  buckets: 4096
  max_words: 48 # counting the lengths would spend budget
dp:
  schema_share: 0.3
  floor: 3.75
