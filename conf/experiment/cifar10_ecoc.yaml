# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: ecoc
  - override /adversary: adaptive
  - override /attack: all
