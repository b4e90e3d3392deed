# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: buzz2
  - override /adversary: adaptive
  - override /attack: all
