"""Metrics, confidence intervals and the stored format."""
