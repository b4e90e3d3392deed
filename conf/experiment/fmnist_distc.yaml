# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: distc
  - override /adversary: adaptive
  - override /attack: all
