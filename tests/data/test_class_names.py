import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgod_d2.data.catalog import get_dataset_category_ids
from dgod_d2.data.class_names import DEFAULT_ALIASES, match_classes, merge_classes
from dgod_d2.errors import DGODError
from support.dataset_writers import WRITERS, build_dataset_config, read_boxes_by_stem, write_coco

NAMES = ("C", "C++", "K", "a-b", "ab", "k")
SIMILAR_NAME_BOXES = {"a": [(name, (index * 10, 2, index * 10 + 8, 10)) for index, name in enumerate(NAMES)]}


@pytest.mark.parametrize("write", WRITERS)
def test_similar_names_of_one_dataset_are_distinct_classes(write, tmp_path):
    assert read_boxes_by_stem(write(tmp_path, SIMILAR_NAME_BOXES)) == SIMILAR_NAME_BOXES


def test_category_ids_and_class_options_use_the_exact_name(tmp_path):
    entry = write_coco(tmp_path, SIMILAR_NAME_BOXES)
    assert get_dataset_category_ids(build_dataset_config(TEST=[entry], CLASSES=["k", "K", "a-b"]), entry) == {
        0: 6,
        1: 3,
        2: 4,
    }
    assert get_dataset_category_ids(build_dataset_config(TEST=[entry], CLASSES=["K"], ALIASES=[("k", "K")]), entry) == {
        0: 3
    }
    assert read_boxes_by_stem(f"{entry}?classes=K") == {"a": [SIMILAR_NAME_BOXES["a"][2]]}


@pytest.mark.parametrize(
    ("names", "classes", "aliases", "expected"),
    [
        (["K", "k"], ["K"], (), {"K": 0}),
        (["k"], ["K", "k"], (), {"k": 1}),
        (["k"], ["K"], (), {"k": 0}),
        (["A-B", "AB"], ["ab", "a-b"], (), {"A-B": 1, "AB": 0}),
        (["e\u0301"], ["\u00c9", "\u00e9"], (), {"e\u0301": 1}),
        (["Car", "car"], ["car"], [("Car", "car")], {"Car": 0, "car": 0}),
        (["CAR", "Car"], ["car"], [("Car", "car"), ("CAR", "car")], {"CAR": 0, "Car": 0}),
        (["K", "k"], ["king"], [("K", "king")], {"K": 0}),
        (["K", "k"], ["black", "white"], [("white", "K"), ("black", "k")], {"K": 1, "k": 0}),
        (["Motor_Bike", "Person"], ["pedestrian", "motor"], DEFAULT_ALIASES, {"Motor_Bike": 1, "Person": 0}),
    ],
)
def test_match_classes(names, classes, aliases, expected):
    assert match_classes(names, classes, aliases) == expected


@pytest.mark.parametrize(
    ("names", "classes"),
    [(["CAR"], ["Car", "car"]), (["CAR", "Car"], ["car"]), (["motorcycle"], ["motor", "motorbike"])],
)
def test_ambiguous_match_raises(names, classes):
    with pytest.raises(DGODError, match=r"no unique match.*DGOD\.DATA\.ALIASES"):
        match_classes(names, classes, DEFAULT_ALIASES)


def test_later_dataset_adds_the_class_that_it_distinguishes():
    assert merge_classes([["K", "Car"], ["k", "K", "car"]], ()) == ("K", "Car", "k")


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.text("aA-_ ", min_size=1, max_size=3) | st.sampled_from(["bike", "Bike", "bicycle"]), unique=True))
def test_merged_classes_match_their_source_names_one_to_one(names):
    classes = merge_classes([names, names[::-1]], DEFAULT_ALIASES)
    assert classes == tuple(names)
    assert match_classes(names, classes, DEFAULT_ALIASES) == {name: index for index, name in enumerate(names)}
