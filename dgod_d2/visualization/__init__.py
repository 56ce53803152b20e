"""Drawing of boxes, image grids and dataset previews."""
