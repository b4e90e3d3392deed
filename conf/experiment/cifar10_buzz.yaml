# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: buzz2
  - override /adversary: adaptive
  - override /attack: all
