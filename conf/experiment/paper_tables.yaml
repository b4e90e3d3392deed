# @package _global_
# Every table of the paper. A command-line override of dataset, defense or adversary replaces that axis of the grid.
defaults:
  - override /adversary: adaptive
  - override /attack: all

only_reported: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: fmnist,cifar10
      defense: glob(*,exclude=[custom,bart,odds?*])
      adversary: pure,adaptive1,adaptive25,adaptive50,adaptive75,adaptive
