"""Augmentation components that run on the detector's device."""
