# @package _global_
dataset: demo
