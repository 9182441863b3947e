# @package _global_
dataset: sms
suits: spam
data:
  header: false
  label: "0"
  text: "1"
