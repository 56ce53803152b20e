"""The training data loader, its mapper and its workers."""
