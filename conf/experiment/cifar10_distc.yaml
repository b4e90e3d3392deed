# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: distc
  - override /adversary: adaptive
  - override /attack: all
