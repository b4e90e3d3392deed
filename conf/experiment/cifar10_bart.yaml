# @package _global_
defaults:
  - override /dataset: cifar10
  - override /defense: bart4
  - override /adversary: adaptive
  - override /attack: all
