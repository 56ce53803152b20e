"""The videos of a dataset entry, and their sampled frames as unlabeled images."""

import os
from collections import Counter
from typing import NamedTuple

from dgod_d2.data.dataset import Dataset, Sample
from dgod_d2.data.datasets.discovery.layout import Layout
from dgod_d2.data.datasets.discovery.selection import filter_by_pattern
from dgod_d2.data.datasets.validation import read_sample_size
from dgod_d2.data.entry import Entry
from dgod_d2.data.imaging.frame_cache import extract_frames
from dgod_d2.data.imaging.video import Video, is_video
from dgod_d2.errors import DGODError

DRAWN_VIDEO_SUFFIX = ".boxes.mp4"  # the output of `dgod predict --draw`, which is never found in a directory
_MAX_FAILED_PROBES = 20  # for each directory and suffix, since a probe takes milliseconds


class VideoListing(NamedTuple):
    """The videos of an entry, each with its relative path as `image_id`, and the directories that were searched."""

    videos: list[Sample]
    directories: list[str]
    has_images: bool


def list_videos(entry: Entry) -> VideoListing:
    """Return the video file at `entry`, or the videos in its directory whose names match its `match` option."""
    if not os.path.isdir(entry.path):
        videos = [Sample(entry.path, os.path.basename(entry.path))] if is_video(entry.path) else []
        return VideoListing(videos, [], has_images=not videos)
    layout = Layout()
    layout.search(entry.resolve_path("images") or entry.path, labels=False)
    videos = []
    failure_counts: Counter[tuple[str, str]] = Counter()
    for sample in filter_by_pattern(entry, [Sample(*item) for item in layout.other_files.items()]):
        directory, name = os.path.split(sample.file_name)
        group = directory, os.path.splitext(name)[1] or name
        if not name.lower().endswith(DRAWN_VIDEO_SUFFIX) and failure_counts[group] < _MAX_FAILED_PROBES:
            if is_video(sample.file_name):
                videos.append(sample)
            else:
                failure_counts[group] += 1
    has_images = layout.unsupported_images or filter_by_pattern(entry, [Sample(file, "") for file in layout.images])
    return VideoListing(videos, layout.directories, bool(has_images))


def add_video_frames(entry: Entry, videos: list[Sample], dataset: Dataset) -> None:
    """Append a sample with the id `<video>#<frame index>` to `dataset` for each sampled frame of `videos`."""
    video_by_first_frame: dict[str, str] = {}
    for item in videos:
        dataset.inputs.append(item.file_name)
        try:
            video = Video(item.file_name)
        except DGODError as error:
            dataset.add_problem("unreadable video", error, fatal=entry.needs_all_files)
            continue
        files, is_complete = extract_frames(video)
        first_video = video_by_first_frame.setdefault(files.get(0, item.file_name), item.file_name)
        if first_video != item.file_name:
            dataset.add_warning("repeated video", f"{item.file_name} is a copy of {first_video}, and is skipped.")
            continue
        if not is_complete:
            message = f"{item.file_name} is truncated or damaged. Only the frames before the damage are sampled."
            dataset.add_warning("incomplete video", message)
        for index, file in files.items():
            dataset.samples.append(Sample(file, f"{item.image_id}#{index}"))
            read_sample_size(dataset.samples[-1], dataset)
        dataset.inputs += files.values()
    if not dataset.samples:
        dataset.add_error("no images", f"{entry} has no images and no readable video.")
