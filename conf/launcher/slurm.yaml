# @package _global_
# Run a sweep as a Slurm job array. A job that is preempted or times out is requeued, and resumes from the cache.
defaults:
  - override /hydra/launcher: submitit_slurm

progress: false

hydra:
  launcher:
    timeout_min: 1440
    max_num_timeout: 20
    cpus_per_task: 4
    mem_gb: 16
    gres: gpu:1  # null for a cluster without GPUs
