"""The hard-label query interface to a defense."""
