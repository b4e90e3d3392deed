"""Stage keys, source hashing and atomic storage."""
