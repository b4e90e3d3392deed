"""The networks of the defenses and of the adversaries."""
