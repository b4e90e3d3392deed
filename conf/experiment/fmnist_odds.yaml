# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: odds
  - override /adversary: adaptive
  - override /attack: all
