"""Writing video files, a frame at a time."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL.Image import Image

from dgod_d2.errors import DGODError
from dgod_d2.files import atomic_write
from dgod_d2.overwrite import OutputKind, read_prefix


def _is_drawn_video(path: Path) -> bool:
    """An MP4 file as FFmpeg writes it for OpenCV, with the MPEG-4 Part 2 codec."""
    capture = cv2.VideoCapture(str(path.absolute()))
    is_mpeg4 = int(capture.get(cv2.CAP_PROP_FOURCC)).to_bytes(4, "little", signed=True) in (b"mp4v", b"FMP4")
    return is_mpeg4 and b"isomiso2mp41" in read_prefix(path, 64)


DRAWN_VIDEO = OutputKind("a video drawn by `dgod predict`", _is_drawn_video)


@contextmanager
def open_video_writer(path: Path, fps: float) -> Iterator[Callable[[Image], None]]:
    """
    Provide a function that appends a frame. The MP4 file is written to `path` atomically on exit.
    The encoder would crop an odd width or height, so the last column or row is repeated.
    """
    with atomic_write(path) as stream, tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        encoded_path, writer = Path(temporary_directory, "video.mp4"), cv2.VideoWriter()  # OpenCV writes only to a name

        def write_frame(image: Image) -> None:
            pixels = np.pad(np.asarray(image), ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge")
            if not (
                writer.isOpened() or writer.open(str(encoded_path), writer.fourcc(*"mp4v"), fps, pixels.shape[1::-1])
            ):
                raise DGODError(f"OpenCV cannot encode {path}.")
            writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))

        try:
            yield write_frame
        finally:
            writer.release()
        with encoded_path.open("rb") as encoded_stream:
            shutil.copyfileobj(encoded_stream, stream)
