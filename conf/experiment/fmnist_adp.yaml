# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: adp
  - override /adversary: adaptive
  - override /attack: all
