"""Devices, precision, seeding, batching, model freezing and fast layers."""
