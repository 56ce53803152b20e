"""Datasets, images, augmentation and the training data loader."""
