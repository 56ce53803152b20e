"""Parsing of text, JSON and XML annotation files, with size limits and with errors that name the location."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from lxml import etree

from dgod_d2.data.dataset import Box, Size
from dgod_d2.errors import DGODError

MAX_DATASET_BYTES = 4 << 30  # per dataset file; BDD100K's training labels are about 1.5 GB
MAX_LABEL_BYTES = 64 << 20  # per image's label file; 100,000 VOC objects are about 30 MB

PARSE_ERRORS = (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError)
"""The exceptions that indexing or converting a value of an unexpected type raises."""

# Without `huge_tree`, libxml2 also refuses more than 256 levels of nesting.
_XML_OPTIONS: dict[str, Any] = {"resolve_entities": False, "remove_comments": True, "remove_pis": True}
_XML_PARSER = etree.XMLParser(**_XML_OPTIONS)


@contextmanager
def _open_file(path: str, limit: int) -> Iterator[BinaryIO]:
    try:
        if os.stat(path).st_size > limit:
            raise DGODError(f"{path} is larger than the limit of {limit >> 20:,} MiB for such a file.")
        with open(path, "rb", buffering=0) as stream:
            yield stream
    except OSError as error:
        raise DGODError(f"Cannot read {path}: {error.strerror}.") from error


def read_bytes(path: str, limit: int = MAX_LABEL_BYTES) -> bytes:
    """Return the content of `path`. Raises DGODError if it is unreadable or larger than `limit` bytes."""
    with _open_file(path, limit) as stream:
        return stream.read()


def read_lines(path: str) -> list[str]:
    """Return the stripped lines of a UTF-8 file. Blank lines are included, so that indices give line numbers."""
    try:
        return [line.strip() for line in read_bytes(path).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise DGODError(f"{path} is not UTF-8 text (possibly UTF-16). Save it as UTF-8.") from None


def read_json(path: str, limit: int = MAX_LABEL_BYTES) -> Any:
    """Return the parsed content of a JSON file of at most `limit` bytes, or raise DGODError."""
    try:
        return json.loads(read_bytes(path, limit))
    except UnicodeDecodeError:
        raise DGODError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise DGODError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise DGODError(f"{path} is nested too deeply to be an annotation file.") from None


def get_records(path: str, content: Any) -> list[Any]:
    """Return the parsed JSON `content` of `path`. Raises DGODError unless it is a list."""
    if not isinstance(content, list):
        raise DGODError(f"{path} has another format: its top-level JSON value is not a list.")
    return content


def read_xml(path: str, root_tag: str | None = None) -> Any:
    """Return the root element. Raises DGODError for invalid XML, entity declarations or another `root_tag`."""
    try:
        root = etree.fromstring(read_bytes(path), _XML_PARSER)
    except etree.XMLSyntaxError as error:
        raise DGODError(f"{path} is not valid XML: {error.msg}.") from None
    _check_xml_root(path, root, root_tag)
    return root


def read_xml_root_tag(path: str) -> str | None:
    """Return the tag of the root element without parsing the rest of the file, or None if it is not readable XML."""
    with suppress(OSError, etree.XMLSyntaxError), open(path, "rb") as stream:
        return next(etree.iterparse(stream, ("start",), **_XML_OPTIONS))[1].tag
    return None


def iterate_xml_children(path: str, root_tag: str, tags: tuple[str, ...]) -> Iterator[Any]:
    """
    Yield the children of the root element that have one of `tags`. Each is then detached, so the memory use is that
    of one child and not of the file. Raises DGODError as `read_xml` does.
    """
    with _open_file(path, MAX_DATASET_BYTES) as stream:
        try:
            root = next(etree.iterparse(stream, ("start",), **_XML_OPTIONS))[1]
            _check_xml_root(path, root, root_tag)
            stream.seek(0)
            for _, element in etree.iterparse(stream, tag=tags, **_XML_OPTIONS):
                if (parent := element.getparent()).getparent() is None:
                    yield element
                    del parent[: parent.index(element)]
        except etree.XMLSyntaxError as error:
            raise DGODError(f"{path} is not valid XML: {error.msg}.") from None


def _check_xml_root(path: str, root: Any, root_tag: str | None) -> None:
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and (declarations.entities() or declarations.system_url):
        raise DGODError(f"{path} declares XML entities, which are not expanded. Remove its DOCTYPE.")
    if root_tag not in (None, root.tag):
        raise DGODError(f"{path} has another format: its root element is <{root.tag}>, not <{root_tag}>.")


def parse_lines(path: str, parse_row: Callable[[list[str]], Box | None], expected_syntax: str) -> list[Box]:
    """
    Return the boxes of a file with one object per line.

    Args:
        parse_row: receives the fields of a line, and returns None to skip it.
        expected_syntax: the columns of a valid line, for error messages.
    """
    boxes = []
    for line_number, line in enumerate(read_lines(path), start=1):
        try:
            if line and (box := parse_row(line.split())):
                boxes.append(box)
        except PARSE_ERRORS as error:
            cause = f"{format_parse_error(error)} in {line[:120]!r}"
            raise DGODError(f"{path}, line {line_number}: {cause}. Expected `{expected_syntax}`.") from None
    return boxes


@contextmanager
def convert_parse_errors(location: str) -> Iterator[None]:
    """Convert the exceptions in `PARSE_ERRORS` to a DGODError whose message starts with `location`."""
    try:
        yield
    except PARSE_ERRORS as error:
        raise DGODError(f"{location}: {format_parse_error(error)}.") from None


def format_parse_error(error: Exception) -> str:
    """Return the cause of an exception in `PARSE_ERRORS` as a clause for an error message."""
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return str(error) if isinstance(error, ValueError) else f"a value is empty or of the wrong type ({error})"


def parse_floats(values: Iterable[Any], count: int | None = None) -> list[float]:
    """Return `values` as floats. Raises ValueError unless all are finite and, if set, their number is `count`."""
    parsed = list(map(float, values))
    if count is not None and len(parsed) != count:
        raise ValueError(f"there are {len(parsed)} numbers instead of {count}")
    if not math.isfinite(sum(parsed)):
        raise ValueError("a number is not finite")
    return parsed


def is_number(text: str) -> bool:
    """Whether `float` accepts `text`."""
    try:
        float(text)
    except ValueError:
        return False
    return True


def parse_bool(value: Any) -> bool:
    """Parse a flag that is stored as a number, a boolean or the text of either."""
    if not isinstance(value, str):
        return bool(value)
    text = value.strip().lower()
    return text in ("true", "yes") or (text not in ("", "0", "false", "no", "none", "unspecified") and float(text) != 0)


def parse_declared_size(height: Any, width: Any) -> Size | None:
    """Return (height, width), or None for the empty or zero values that labeling tools write for an unknown size."""
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None


def get_child_texts(element: Any) -> dict[str, Any]:
    """Map the tag of each child of an XML `element` to its text. Several times faster than a `find` per tag."""
    return {child.tag: child.text for child in element}
