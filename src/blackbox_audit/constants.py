NULL = -1
"""The label that a defense returns to reject an image."""

MAX_LEVEL = 255
"""The largest value of an 8-bit pixel."""

MAX_PROBE_BATCH_COUNT = 6
"""The batches that the test for a randomized or stateful defense may send."""

ERROR_FILE = "error.txt"
"""Marks a sweep's failed job, with the sweep's group, the job's overrides and the cause, each on a new line."""
