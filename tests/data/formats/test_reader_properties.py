import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgod_d2.data.datasets.reading import read_dataset
from dgod_d2.data.entry import Entry
from dgod_d2.errors import DGODError
from support.dataset_writers import HEIGHT, WIDTH, WRITERS, WRITERS_WITH_ANY_CLASS, write_cityscapes, write_hrsc

seeded_settings = settings(derandomize=True, database=None, deadline=None, max_examples=15)


def build_interval_strategy(length):
    """Quarter pixels, and longer than VOC's one-pixel placeholder."""
    return st.tuples(st.integers(0, length * 2), st.integers(8, length * 2)).map(lambda s: (s[0] / 4, sum(s) / 4))


boxes = st.tuples(build_interval_strategy(WIDTH), build_interval_strategy(HEIGHT)).map(
    lambda s: (s[0][0], s[1][0], s[0][1], s[1][1])
)
class_names = st.from_regex(r"[a-eé船]{1,4}( [A-Z]{1,2})?", fullmatch=True)
stems = st.from_regex(r"[0-9a-zü]([0-9a-z ._-]{0,4}[0-9a-z])?", fullmatch=True)
FIXED_NAMES = {write_cityscapes: st.sampled_from(["car", "rider"]), write_hrsc: st.just("ship")}


@pytest.mark.slow
@pytest.mark.parametrize("write", [*WRITERS_WITH_ANY_CLASS, *FIXED_NAMES])
@seeded_settings
@given(data=st.data())
def test_boxes_round_trip(write, data):
    max_count = 1 if write is write_cityscapes else 3  # its polygons occlude one another
    objects = st.lists(st.tuples(FIXED_NAMES.get(write, class_names), boxes), min_size=1, max_size=max_count)
    boxes_by_stem = data.draw(st.dictionaries(stems, objects, min_size=1, max_size=2))
    with tempfile.TemporaryDirectory() as directory:
        dataset = read_dataset(Entry(str(write(Path(directory), boxes_by_stem))))
    assert not dataset.problems
    assert boxes_by_stem == {
        Path(sample.file_name).stem.removesuffix("_leftImg8bit"): [
            (box.name, tuple(round(value, 4) for value in box.xyxy)) for box in sample.boxes
        ]
        for sample in dataset.samples
    }


INSERTED_BYTES = [
    b"",
    b"null",
    b"[]",
    b"{}",
    b'"',
    b"-",
    b"1e999",
    b"nan",
    b"\n",
    b" ",
    b"\0",
    b"\xff",
    b"<a/>",
    b"true",
]


@pytest.mark.slow
@pytest.mark.parametrize("write", [*WRITERS, write_hrsc])
def test_a_corrupted_file_raises_or_yields_finite_boxes(write, tmp_path):
    entry = Entry(str(write(tmp_path)))
    files = sorted(path for path in tmp_path.rglob("*") if path.suffix in (".json", ".xml", ".txt", ".yaml"))

    @settings(seeded_settings, max_examples=60)
    @given(st.sampled_from(files), st.integers(0, 999), st.integers(0, 6), st.sampled_from(INSERTED_BYTES))
    def check_corrupted_file(path, position, length, inserted_bytes):
        original = path.read_bytes()
        start = position * len(original) // 1000
        path.write_bytes(original[:start] + inserted_bytes + original[start + length :])
        try:
            dataset = read_dataset(entry)
        except DGODError:
            return
        finally:
            path.write_bytes(original)
        for box in (box for sample in dataset.samples for box in sample.boxes):
            assert all(map(math.isfinite, box.xyxy))
            assert box.name in dataset.category_ids or (box.name is None and box.iscrowd)

    check_corrupted_file()
