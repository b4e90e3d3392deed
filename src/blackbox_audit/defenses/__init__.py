"""One module per defense. docs/contributing.md describes how to add one."""
