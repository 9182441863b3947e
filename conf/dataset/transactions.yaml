# @package _global_
dataset: transactions
suits: fraud
data:
  label: fraud
  time: time
  entity: card
  amount: amount
  counterparty: merchant
  label_delay: 3d
