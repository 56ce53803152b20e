"""YOLO: one text file per image, with a class index and a normalized box or polygon on each line."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from dgod_d2.data.dataset import Box, Labels
from dgod_d2.data.formats import yolo_rows
from dgod_d2.data.formats.parsing import is_number, parse_floats, parse_lines, read_lines
from dgod_d2.data.formats.yolo_rows import MIN_POLYGON_LENGTH, RowLayout
from dgod_d2.errors import DGODError

_SAMPLE_FILE_COUNT = 100
_SAMPLE_ROW_COUNT = 500


def matches_format(fields: list[str]) -> bool:
    """Whether the `fields` of a file's first line are a YOLO row."""
    return len(fields) >= 5 and all(map(is_number, fields))


@dataclass
class Parser:
    """Parses the label files of one directory. Without a `names_file`, a class is named by its index."""

    names_file: str | None = None
    names: dict[int, str] = field(default_factory=dict)
    has_dataset_yaml: bool = False
    layout: RowLayout | None = None
    """Declared by `kpt_shape`, or else inferred at the first row that is long enough to be a polygon."""
    ignores_last_column: bool = False
    """Whether the user has declared that a sixth column is not an angle."""
    has_angle_column: bool | None = None
    """Inferred at the first row with six columns."""

    def parse_label_file(self, path: str) -> Labels:
        """Return the normalized boxes in the label file `path`."""
        track_id_counts: Counter[tuple[str, float]] = Counter()

        def parse_fields(fields: list[str]) -> Box:
            name, row = self._get_class_name(fields[0]), fields[1:]
            if self.layout is None and len(row) >= MIN_POLYGON_LENGTH:
                parse_floats(row)  # raises for this line, which the sample would omit
                self.layout = yolo_rows.infer_layout(_sample_long_rows(path) or [row], self.has_dataset_yaml)
            if len(row) == 5:
                row, last_value = row[:4], parse_floats(row)[4]
                track_id_counts[name, last_value] += last_value > 1
                if not self.ignores_last_column:
                    self._check_last_value(path, last_value, track_id_counts[name, last_value])
            return yolo_rows.parse_row(name, row, self.layout or RowLayout())

        return Labels(parse_lines(path, parse_fields, "class cx cy width height"), normalized=True)

    def _check_last_value(self, path: str, value: float, track_id_count: int) -> None:
        """Raise ValueError if the sixth column may be an angle, whose unit and direction vary between producers."""
        if self.has_angle_column is None:
            self.has_angle_column = yolo_rows.is_angle_column(_sample_last_columns(path))
        if self.has_angle_column or track_id_count > 1 or not yolo_rows.is_confidence_or_track_id(value):
            cause = "repeats within one image, so it is" if track_id_count > 1 else "is probably"
            raise ValueError(
                f"the last value, {value:g}, {cause} neither a confidence nor a track id. If it is an angle, write "
                "the box as `class x1 y1 x2 y2 x3 y3 x4 y4`; otherwise add ?last_column=ignore to the path"
            )

    def _get_class_name(self, text: str) -> str:
        index = float(text)
        if index < 0 or not index.is_integer():
            raise ValueError("the class is not a non-negative integer")
        if self.names_file is None:
            self.names.setdefault(int(index), str(int(index)))
        if not (name := self.names.get(int(index))):
            raise ValueError(f"{self.names_file} has no name for class {int(index)}")
        return name


def _sample_long_rows(path: str) -> list[list[str]]:
    """Return rows that may be polygons, without their class, from `path` and evenly spaced files beside it."""
    paths = _list_label_files(path)
    files = _read_numeric_rows(dict.fromkeys([path, *paths[:: len(paths) // _SAMPLE_FILE_COUNT + 1]]))
    rows = [fields[1:] for file_rows in files for fields in file_rows if len(fields) > MIN_POLYGON_LENGTH]
    return rows[:: len(rows) // _SAMPLE_ROW_COUNT + 1]


def _sample_last_columns(path: str) -> list[list[tuple[str, float]]]:
    """Return (class, last value) of the six-column rows of `path` and of the files that follow it, by file."""
    files = _read_numeric_rows([other for other in _list_label_files(path) if other >= path][:_SAMPLE_FILE_COUNT])
    return [[(fields[0], float(fields[5])) for fields in rows if len(fields) == 6] for rows in files]


def _list_label_files(path: str) -> list[str]:
    return sorted(item.path for item in os.scandir(os.path.dirname(path)) if item.name.lower().endswith(".txt"))


def _read_numeric_rows(paths: Iterable[str]) -> Iterator[list[list[str]]]:
    for path in paths:
        with suppress(DGODError, ValueError):  # reported when that file is parsed
            yield [fields for fields in map(str.split, read_lines(path)) if parse_floats(fields)]
