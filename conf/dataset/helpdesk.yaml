# @package _global_
dataset: helpdesk
suits: journey
data:
  case: CaseID
  order: CompleteTimestamp
  activity: ActivityID
