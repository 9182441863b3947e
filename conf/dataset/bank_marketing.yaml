# @package _global_
dataset: bank_marketing
suits: fraud
data:
  label: "y"
