# @package _global_
dataset: fedprox_synthetic
suits: fraud
