import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

from dgod_d2.cli.main import main
from dgod_d2.config import load_config
from dgod_d2.data.catalog import load_unlabeled_records, setup_datasets
from dgod_d2.data.datasets import registry
from dgod_d2.data.datasets.fingerprint import compute_dataset_fingerprint
from dgod_d2.data.imaging.frame_cache import extract_frames
from dgod_d2.data.imaging.images import read_image
from dgod_d2.data.imaging.video import IncompleteVideoError, Video, is_video
from dgod_d2.errors import DGODError

CODECS = {
    "avi": "MJPG",
    "flv": "FLV1",
    "mkv": "mp4v",
    "wmv": "WMV2",
    "ogv": "VP80",
    "mpg": "mpg1",
    "vob": "mpg2",
    "ts": "mpg2",
    "m2ts": "mpg2",
    "mxf": "mpg2",
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory := tmp_path_factory.mktemp("cache")))
    return directory


def write_video(path, positions, fps=10, codec="FFV1"):
    """Each frame has a red square of 6 pixels at the given x, on a gray background with new noise."""
    generator = np.random.default_rng(0)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, (96, 64))
    for x in positions:
        frame = generator.normal(90, 8, (64, 96, 3)).astype(np.uint8)
        frame[20:26, x : x + 6] = 0, 0, 255
        writer.write(frame)
    writer.release()
    return str(path)


def list_image_ids(entry, labeled=False):
    return [sample.image_id for sample in registry.load_dataset(str(entry), labeled).samples]


@pytest.mark.parametrize("fps", [10, 30])
def test_frames_are_sampled_by_time(fps, tmp_path):
    cfg = load_config(None, ["DATASETS.UNLABELED", write_video(tmp_path / "a.avi", range(2 * fps), fps)])
    setup_datasets(cfg)
    records = load_unlabeled_records(cfg, cfg.DATASETS.UNLABELED[0])
    indices = range(0, 2 * fps, fps // 2)
    assert [record["image_id"] for record in records] == [f"a.avi#{index}" for index in indices]
    for record, x in zip(records, indices, strict=True):
        assert (record["height"], record["width"]) == (64, 96)
        assert read_image(record["file_name"])[23, x + 3].tolist() == pytest.approx([255, 0, 0], abs=20)
    assert [path.name for path in tmp_path.iterdir()] == ["a.avi"]


def test_frames_that_differ_only_in_noise_are_dropped(tmp_path):
    assert list_image_ids(write_video(tmp_path / "a.avi", [10] * 20 + [50] * 20)) == ["a.avi#0", "a.avi#20"]


def test_a_directory_combines_images_and_videos_of_any_name(tmp_path):
    (tmp_path / "day").mkdir()
    shutil.move(write_video(tmp_path / "a.avi", range(0, 60, 6)), tmp_path / "day/recording")
    assert list_image_ids(tmp_path) == ["day/recording#0", "day/recording#5"]
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.png")
    shutil.copy(tmp_path / "day/recording", tmp_path / "day/recording.bak")
    write_video(tmp_path / "a.boxes.mp4", [0, 9], codec="mp4v")
    assert list_image_ids(tmp_path) == ["photo", "day/recording#0", "day/recording#5"]
    assert list_image_ids(f"{tmp_path}?match=*.png") == ["photo"]


def test_frames_are_not_background_images_of_a_labeled_dataset(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.png")
    (tmp_path / "photo.txt").write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "classes.txt").write_text("ship")
    write_video(tmp_path / "a.avi", [0, 0])
    assert list_image_ids(tmp_path, labeled=True) == ["photo"]
    assert list_image_ids(tmp_path) == ["photo", "a.avi#0"]


def test_an_unreadable_video_is_an_error_unless_skipped(tmp_path):
    write_video(tmp_path / "a.avi", [0, 0])
    (tmp_path / "b.mp4").write_bytes(bytes(99))
    with pytest.raises(DGODError, match=r"b\.mp4 is damaged"):
        list_image_ids(tmp_path)
    assert list_image_ids(f"{tmp_path}?missing=skip") == ["a.avi#0"]


def test_the_cache_is_keyed_by_content_and_deleted_frames_are_restored(tmp_path, cache_directory, monkeypatch):
    path = write_video(tmp_path / "a.avi", range(0, 60, 3))
    fingerprint = compute_dataset_fingerprint(path, labeled=False)
    sorted(cache_directory.rglob("*.jpg"))[1].unlink()
    assert compute_dataset_fingerprint(path, labeled=False) == fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(Video, "sample_frames")
        assert compute_dataset_fingerprint(str(shutil.copy(path, tmp_path / "b.avi")), labeled=False) == fingerprint
    write_video(path, range(60, 0, -3))
    assert compute_dataset_fingerprint(path, labeled=False) != fingerprint


def test_concurrent_extractions_give_the_same_files(tmp_path, cache_directory):
    path = write_video(tmp_path / "a.avi", range(0, 80, 2))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(extract_frames, [Video(path) for _ in range(4)])
    assert list(first.files) == list(range(0, 40, 5)) and others == [first] * 3
    assert sum(file.is_file() for file in cache_directory.rglob("*")) == len(first.files) + 1


def test_inspect_reports_a_truncated_video_also_from_the_cache(tmp_path, capsys):
    path = tmp_path / "a.avi"
    write_video(path, range(0, 80, 2))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for _ in range(2):
        main(["inspect", str(path)])
        output = capsys.readouterr().out
        assert "Images: 4." in output and "a.avi is truncated" in output


@pytest.mark.parametrize("suffix", CODECS)
def test_only_a_truncated_file_is_incomplete(suffix, tmp_path):
    path = tmp_path / "recording"
    shutil.move(write_video(tmp_path / f"a.{suffix}", range(75), 25, CODECS[suffix]), path)
    video = Video(path)
    assert is_video(str(path)) and len(list(video.iterate_frames())) == 75
    assert [index for index, _ in video.sample_frames(1)] == [0, 25, 50]
    video.check_complete()
    content = path.read_bytes()
    for fraction in (0.61, 0.77, 0.93):
        path.write_bytes(content[: int(len(content) * fraction) | 1])
        video = Video(path)
        list(video.iterate_frames())
        with pytest.raises(IncompleteVideoError):
            video.check_complete()


def test_text_playlists_and_still_images_are_not_videos(tmp_path):
    write_video(tmp_path / "a.avi", [0, 9])
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile a.avi\n")
    (tmp_path / "notes.nfo").write_text("a night street\n" * 900, encoding="utf-16")
    (tmp_path / "source.ts").write_text("export const a = 1;\n" * 900)
    Image.new("RGB", (32, 32)).save(tmp_path / "a.THM", "JPEG")
    assert [path.name for path in tmp_path.iterdir() if is_video(str(path))] == ["a.avi"]
