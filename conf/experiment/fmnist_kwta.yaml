# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: kwta
  - override /adversary: adaptive
  - override /attack: all
