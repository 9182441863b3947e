# @package _global_
task:
  bins: 16
  inputs: basic # with this much noise the counts and times gain nothing
