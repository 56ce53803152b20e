"""A dataset specified by path: `PATH` or `PATH?option=value&option=value`."""

import os
from dataclasses import dataclass, field

from dgod_d2.errors import DGODError

FORMATS = (
    *("coco", "bdd100k", "voc", "hrsc", "yolo", "kitti", "dota", "cityscapes"),
    *("labelme", "cvat", "label_studio", "createml", "images"),
)

# The allowed values of each option. An empty tuple allows any text.
OPTIONS: dict[str, tuple[str, ...]] = {
    "format": FORMATS,
    **dict.fromkeys(("images", "labels", "names", "split", "match", "classes", "ignore", "weather", "timeofday"), ()),
    "missing": ("skip", "empty"),
    "size": ("image",),
    "last_column": ("ignore",),
}


@dataclass(frozen=True)
class Entry:
    """The absolute path of a dataset and its options."""

    path: str
    options: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Entry":
        """Parse `PATH?option=value&...`. An existing path that contains `?` has no options."""
        path, query = text, ""
        if "?" in text and not os.path.exists(text):
            path, _, query = text.rpartition("?")
        options = {}
        for item in filter(None, query.split("&")):
            key, _, value = item.partition("=")
            if key not in OPTIONS or not value:
                raise DGODError(f"{text}: {item!r} is not option=value. Options: {', '.join(OPTIONS)}.")
            if OPTIONS[key] and value not in OPTIONS[key]:
                raise DGODError(f"{text}: {key} must be one of {', '.join(OPTIONS[key])}, not {value!r}.")
            options[key] = value
        return cls(resolve_local_path(os.getcwd(), path), options)

    def __str__(self) -> str:
        query = "&".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.path}?{query}" if query else self.path

    @property
    def needs_all_files(self) -> bool:
        """Whether a missing file is an error, which it is unless the `missing` option is set."""
        return "missing" not in self.options

    def get_values(self, key: str) -> list[str]:
        """Return the items of the comma-separated option `key`."""
        return [value.strip() for value in self.options.get(key, "").split(",") if value.strip()]

    def resolve_path(self, key: str) -> str | None:
        """Return the existing path in the option `key`, resolved against the entry's directory, or None if unset."""
        if key not in self.options:
            return None
        directory = self.path if os.path.isdir(self.path) else os.path.dirname(self.path)
        path = resolve_local_path(directory, self.options[key])
        if not os.path.exists(path):
            raise DGODError(f"{self}: {key}= refers to {path}, which does not exist.")
        return path


def resolve_local_path(directory: str, name: str) -> str:
    """Return the normalized path of `name`, which may have Windows separators, resolved against `directory`."""
    return os.path.normpath(os.path.join(directory, os.path.expanduser(name.replace("\\", "/"))))
