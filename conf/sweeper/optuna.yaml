# @package _global_
# Maximize robust accuracy on the validation split with Optuna's TPE sampler. Requires hydra-optuna-sweeper.
defaults:
  - override /hydra/sweeper: optuna

dataset:
  split: validation

objective:
  metric: robust_accuracy

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1  # trials per batch; raise it together with a launcher's parallelism
    sampler:
      seed: 0
