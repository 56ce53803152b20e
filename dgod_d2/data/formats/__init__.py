"""Parsers of annotation formats, one module per format. `datasets.reading.read_dataset` selects among them."""
