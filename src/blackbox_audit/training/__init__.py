"""The Lightning training loop that trains every network."""
