"""The Hydra application: jobs, sweeps, W&B tracking and error formatting."""
