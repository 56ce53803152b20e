"""The idx files of MNIST, Fashion-MNIST and EMNIST, gzipped or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from dgod_d2.errors import DGODError

MAX_BYTES = 2**31  # the largest of these sets, EMNIST ByClass, has 0.55 GB


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Return the uint8 array in `path`: labels of shape (N,) for `dimensions=1`, images (N, H, W) for 3."""
    try:
        with path.open("rb") as file:
            # Detect gzip by content: browsers often decompress a download without renaming it.
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            if stream.read(4) != bytes([0, 0, 8, dimensions]):
                raise DGODError(f"{path} is not an idx file of {'labels' if dimensions == 1 else 'images'}.")
            shape = struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))
            if not 0 < (byte_count := math.prod(shape)) <= MAX_BYTES:
                raise DGODError(f"{path} declares the shape {shape}; it must hold between 1 byte and 2 GiB.")
            content = stream.read(byte_count + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise DGODError(f"{path} is damaged or unreadable: {error}. Download it again.") from error
    if len(content) != byte_count:
        defect = "is truncated" if len(content) < byte_count else "has trailing bytes"
        raise DGODError(f"{path} {defect} for its shape {shape}. Download it again.")
    return np.frombuffer(content, np.uint8).reshape(shape)
