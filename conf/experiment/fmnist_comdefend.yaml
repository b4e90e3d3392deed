# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: comdefend
  - override /adversary: adaptive
  - override /attack: all
