# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: fd
  - override /adversary: adaptive
  - override /attack: all
