"""The config schema, its validation and the attack plan. Nothing here imports torch."""
