# @package _global_
defaults:
  - override /dataset: fmnist_sample
  - override /defense: fd
  - override /adversary: adaptive
  - override /attack: all
