# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: bart4
  - override /adversary: adaptive
  - override /attack: all
