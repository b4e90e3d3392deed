# @package _global_
# Run a sweep's jobs in parallel processes on this machine. joblib divides the CPU cores among the workers.
defaults:
  - override /hydra/launcher: joblib

progress: false

hydra:
  launcher:
    n_jobs: -1  # one worker per CPU core
    batch_size: 1
