"""Dataset registration, reading and validation."""
