"""The hooks that every training run uses."""
