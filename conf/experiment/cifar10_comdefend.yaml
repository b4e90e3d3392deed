# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: comdefend
  - override /adversary: adaptive
  - override /attack: all
