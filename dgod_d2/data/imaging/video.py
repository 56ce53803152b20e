"""Identifying and decoding video files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from dgod_d2.data.imaging.containers import is_truncated
from dgod_d2.data.imaging.images import IMAGE_SUFFIXES
from dgod_d2.errors import DGODError
from dgod_d2.overwrite import read_prefix

# A file with one of these suffixes is a video even if it cannot be decoded, so that it is reported.
_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mxf", ".ogv", ".vob", ".webm", ".wmv"),
)
_BINARY_CONTENT = re.compile(rb"[\0-\x08]|^YUV4MPEG2")
_HEADER_BYTES = 4096
_DEFAULT_FPS = 25.0  # for a file that declares none
_MAX_RETRIES = 1000  # reads after a failed one; any success shows that the failure was not the end of the stream


class IncompleteVideoError(DGODError):
    """Decoding stopped before the end of a video, because the file is truncated or damaged."""


def is_video(path: str) -> bool:
    """Whether `path` is a file with a video suffix, or without an image suffix and with two decodable frames."""
    if path.lower().endswith(IMAGE_SUFFIXES) or not os.path.isfile(path):
        return False
    if path.lower().endswith(_SUFFIXES):
        return True
    capture = _open_capture(Path(path))
    is_rendered_text = capture.get(cv2.CAP_PROP_FOURCC) == cv2.VideoWriter.fourcc(*"ansi")
    return not is_rendered_text and capture.grab() and capture.grab()


class Video:
    """A video file, with the frame rate and the frame count (`length`, possibly an estimate or 0) of its header."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        if not self.path.is_file():  # OpenCV would also take a stream's address or a numbering pattern
            raise DGODError(f"Video {path} does not exist.")
        capture = _open_capture(self.path)
        self.length = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        self.fps = capture.get(cv2.CAP_PROP_FPS) or _DEFAULT_FPS
        self._incomplete_frame_count: int | None = None
        if not capture.grab():
            raise DGODError(f"{path} is damaged, or is not a video that OpenCV can decode.")

    def iterate_frames(self) -> Iterator[np.ndarray]:
        """Yield every frame as uint8 RGB [H, W, 3], rotated as the metadata specifies."""
        return (pixels for _, pixels in self.sample_frames(0))

    def sample_frames(self, interval: float) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the pixels of the first frame in each period of `interval` seconds, or with 0 of all."""
        capture = _open_capture(self.path)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # the default differs between OpenCV releases
        frame_count, elapsed_time, previous_timestamp, next_time = 0, 0.0, 0.0, 0.0
        while capture.grab():
            timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if frame_count:  # a timestamp may be missing, and restarts in concatenated streams
                elapsed_time += timestamp - previous_timestamp if timestamp > previous_timestamp else 1 / self.fps
            previous_timestamp = timestamp
            if (rounded_time := round(elapsed_time, 6)) >= next_time:
                if (frame := capture.retrieve()[1]) is None:
                    break
                next_time = (rounded_time // interval + 1) * interval if interval else 0
                yield frame_count, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            frame_count += 1
        # A larger `length` is no proof: it may include trimmed frames, or be estimated from the audio's duration.
        if is_truncated(self.path) or any(capture.grab() for _ in range(_MAX_RETRIES)):
            self._incomplete_frame_count = frame_count

    def check_complete(self) -> None:
        """Raise `IncompleteVideoError` if a finished iteration over the frames ended before the end of the video."""
        if (frame_count := self._incomplete_frame_count) is not None:
            raise IncompleteVideoError(
                f"{self.path} is truncated or damaged: decoding stopped after {frame_count:,} frames."
            )


def _open_capture(path: Path) -> cv2.VideoCapture:
    """A text file gives a closed capture, since FFmpeg would render it as frames or follow it as a playlist."""
    try:
        is_binary = _BINARY_CONTENT.search(read_prefix(path, _HEADER_BYTES))
    except OSError:
        is_binary = None
    return cv2.VideoCapture(str(path.absolute())) if is_binary else cv2.VideoCapture()
