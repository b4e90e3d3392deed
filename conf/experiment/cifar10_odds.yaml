# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: odds
  - override /adversary: adaptive
  - override /attack: all
