# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: vanilla
  - override /adversary: adaptive
  - override /attack: all
