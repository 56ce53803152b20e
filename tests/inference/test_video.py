import json
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from dgod_d2 import Predictor, model_zoo
from dgod_d2.cli.main import main
from dgod_d2.data.imaging.containers import is_truncated
from dgod_d2.data.imaging.video import Video
from dgod_d2.errors import DGODError
from dgod_d2.inference.video import open_video_writer

FRAME_COUNT = 9


@pytest.fixture
def run(tmp_path):
    (tmp_path / "config.yaml").write_text(model_zoo.get_config("progressive/cfar.yaml").dump())
    return tmp_path


@pytest.fixture
def clip(tmp_path):
    """A red block that moves right by 16 pixels a frame, on gray. Frame 2 is black."""
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 10, (192, 160))
    for index in range(FRAME_COUNT):
        frame = np.full((160, 192, 3), 20, np.uint8)
        frame[48:64, 16 * index : 16 * index + 16, 2] = 255
        writer.write(frame * (index != 2))
    writer.release()
    return tmp_path / "clip.avi"


def test_each_frame_gets_its_detections_and_the_drawing_is_a_video(run, clip, tmp_path):
    main(
        [
            "predict",
            str(run),
            str(clip),
            "--output",
            str(tmp_path / "detections.json"),
            "--draw",
            str(tmp_path / "drawn"),
        ]
    )
    detections = [
        (r["frame"], r["image_id"], r["bbox"]) for r in json.loads((tmp_path / "detections.json").read_bytes())
    ]
    assert detections == [
        (index, f"{clip}#{index}", [16 * index, 48, 16, 16]) for index in range(FRAME_COUNT) if index != 2
    ]
    assert [path.name for path in (tmp_path / "drawn").iterdir()] == ["clip.avi.boxes.mp4"]
    drawn = Video(tmp_path / "drawn/clip.avi.boxes.mp4")
    assert (drawn.length, drawn.fps) == (FRAME_COUNT, 10)
    *_, last = drawn.iterate_frames()
    assert last[56, 136].argmax() == 0 and last[64, 136].argmax() == 1  # a red block in a green box


def test_frames_stay_in_order_when_one_skips_the_model(run, clip):
    predictor = Predictor(run, ["DGOD.SCENES.TARGET.NODATA", 0])
    assert [record["frame"] for record, _ in predictor.video(clip)] == list(range(FRAME_COUNT))


def test_predictor_raises_after_the_last_frame_of_a_truncated_video(run, clip):
    clip.write_bytes(clip.read_bytes()[:-600])
    frame_count, results = len(list(Video(clip).iterate_frames())), []
    with pytest.raises(DGODError, match=f"stopped after {frame_count} frames"):
        results.extend(Predictor(run).video(clip))
    assert 0 < len(results) == frame_count < FRAME_COUNT


@pytest.mark.parametrize(
    ("name", "output", "message"),
    [("absent.mp4", "a.json", "does not exist"), ("text.mp4", "a.json", "damaged"), ("clip.avi", "a.geojson", "geo")],
)
def test_bad_videos_are_refused(run, clip, tmp_path, name, output, message):
    (tmp_path / "text.mp4").write_text("no video")
    with pytest.raises(SystemExit, match=message):
        main(["predict", str(run), str(tmp_path / name), "--output", str(tmp_path / output)])


def test_a_drawn_video_of_odd_size_keeps_its_last_row_and_column(tmp_path):
    pixels = np.zeros((33, 47, 3), np.uint8)
    pixels[-1], pixels[:, -1] = 255, 255
    with open_video_writer(tmp_path / "odd.mp4", 10) as write:
        write(Image.fromarray(pixels))
    (frame,) = Video(tmp_path / "odd.mp4").iterate_frames()
    assert frame.shape == (34, 48, 3) and np.array_equal(frame[:33, :47] > 128, pixels > 128)


def test_rotation_metadata_is_applied(tmp_path):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:16, :16] = 255
    with open_video_writer(path := tmp_path / "portrait.mp4", 10) as write:
        write(Image.fromarray(pixels))
    content = bytearray(path.read_bytes())
    matrix_offset = content.index(b"tkhd") + 44
    struct.pack_into(">5i", content, matrix_offset, 0, 1 << 16, 0, -1 << 16, 0)  # 90 degrees clockwise
    path.write_bytes(content)
    assert np.array_equal(next(Video(path).iterate_frames()) > 128, np.rot90(pixels, -1) > 128)


def test_a_truncated_video_keeps_its_detections_and_fails(run, clip, tmp_path):
    clip.write_bytes(clip.read_bytes()[:-600])
    with pytest.raises(SystemExit, match=r"clip\.avi is truncated"):
        main(["predict", str(run), str(clip), "--output", str(tmp_path / "detections.json")])
    assert json.loads((tmp_path / "detections.json").read_bytes())[0]["bbox"] == [0, 48, 16, 16]


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mov", ".mp4"])
def test_truncation_is_detected_from_the_container(suffix, tmp_path):
    path = tmp_path / f"clip{suffix}"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, (32, 32))
    writer.write(np.zeros((32, 32, 3), np.uint8))
    writer.release()
    assert not is_truncated(path)
    path.write_bytes(path.read_bytes()[:-5])
    assert is_truncated(path)
