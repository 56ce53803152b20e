"""Serialization, weight loading and the run directory."""
