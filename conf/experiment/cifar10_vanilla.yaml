# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: vanilla
  - override /adversary: adaptive
  - override /attack: all
