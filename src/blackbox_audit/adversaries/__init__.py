"""Adversaries, which train surrogate models of a defense."""
