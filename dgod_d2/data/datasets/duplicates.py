"""Finding image files with identical content."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress

_SAMPLE_BYTE_COUNT = 4096


def find_duplicate_files(files: Iterable[str], reference_files: Iterable[str]) -> dict[str, str]:
    """
    Map each of `files` that has the same bytes as one of `reference_files` to that file. Unreadable files match only
    their own path. A file is opened only if its size matches, and read completely only if a sample of it matches too.
    """
    references = dict.fromkeys(reference_files)
    unique_files = dict.fromkeys(files)
    duplicates = {file: file for file in unique_files if file in references}
    groups = [([file for file in unique_files if file not in references], list(references))]
    for compute_key in (os.path.getsize, _hash_sample, _hash_content):
        groups = [subgroup for group in groups for subgroup in _split_group(*group, compute_key)]
    return duplicates | {file: group_references[0] for group_files, group_references in groups for file in group_files}


def _split_group(
    files: list[str], references: list[str], compute_key: Callable[[str], Hashable]
) -> list[tuple[list[str], list[str]]]:
    """Return the (files, references) with the same key, for each key that occurs in both lists."""
    files_by_key = _group_by_key(files, compute_key)
    references_by_key = _group_by_key(references, compute_key) if files_by_key else {}
    return [(group, references_by_key[key]) for key, group in files_by_key.items() if key in references_by_key]


def _group_by_key(files: list[str], compute_key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for file in files:
        with suppress(OSError):
            groups.setdefault(compute_key(file), []).append(file)
    return groups


def _hash_sample(file: str) -> bytes:
    """Hash the middle: uncompressed images of one shape have the same size, header and often border."""
    with open(file, "rb") as stream:
        stream.seek(os.fstat(stream.fileno()).st_size // 2)
        return hashlib.sha1(stream.read(_SAMPLE_BYTE_COUNT)).digest()


def _hash_content(file: str) -> bytes:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha1").digest()
