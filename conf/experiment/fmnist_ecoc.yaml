# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: ecoc
  - override /adversary: adaptive
  - override /attack: all
