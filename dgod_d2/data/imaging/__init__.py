"""Image decoding, rasters, tiles and georeferences."""
