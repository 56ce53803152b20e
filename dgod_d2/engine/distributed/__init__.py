"""Launching ranks, DDP and signal handling."""
