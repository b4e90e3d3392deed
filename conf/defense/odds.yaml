name: odds
module: odds
title: Odds
paper: Roth et al., 2019
mechanisms: [adversarial detection]
reported_on: [fmnist, cifar10]

# pgd: the thresholds jointly accept fpr percent of the calibration's successful PGD examples.
# literal: the formula in the authors' code, which compares a standardized score with a threshold in logits.
# clean: one threshold, which rejects the fraction clean_share of clean images.
rule: pgd
# The paper's "FPR" parameter. It is not the clean rejection rate: a larger value rejects fewer images.
fpr: {fmnist: 1, cifar10: 40}
# [fpr, normal quantile]: the values of fpr in the diagnostics. Only the literal rule reads the normal quantile.
quantiles: [[1, -2.3], [10, -1.28], [20, -0.84], [30, -0.52], [40, -0.25], [50, 0], [80, 0.84]]
clean_share: 0.05

noise:
  copies: {smoke: 4, laptop: 8, paper: 256}
  std: 0.05

calibration:
  images_per_class: {smoke: 50, laptop: 200, paper: null}  # on average; null: all training images
  eps: ${protocol.eps}
  random_start: ${protocol.random_start}
  step_size: {fmnist: 0.015, cifar10: 0.005}
  steps: 10
  # A class pair with fewer images uses the statistics pooled over all pairs.
  smallest_cell: {smoke: 8, laptop: 20, paper: 20}
  smallest_std: 1e-6
