# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: adp
  - override /adversary: adaptive
  - override /attack: all
