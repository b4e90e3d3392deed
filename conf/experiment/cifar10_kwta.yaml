# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: kwta
  - override /adversary: adaptive
  - override /attack: all
