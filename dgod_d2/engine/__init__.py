"""The trainer, its iteration, checkpoints, and the hooks that are independent of any method."""
