"""The release number. It has its own module, which no stage imports, so that a release invalidates no cache."""

VERSION = "0.2.0"
