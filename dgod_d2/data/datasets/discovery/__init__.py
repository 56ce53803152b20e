"""Locating a dataset's images, label files and splits."""
