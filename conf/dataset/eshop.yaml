# @package _global_
dataset: eshop
suits: journey
data:
  case: session ID
  order: order
  activity: page 1 (main category)
