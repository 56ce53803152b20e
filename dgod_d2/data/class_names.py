"""Matching class names between datasets."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from dgod_d2.errors import DGODError

Aliases = Sequence[Sequence[str]]

DEFAULT_ALIASES: Aliases = (
    ("pedestrian", "person"),
    ("bike", "bicycle"),
    ("motor", "motorcycle"),
    ("motorbike", "motorcycle"),
    ("aeroplane", "airplane"),
    ("plane", "airplane"),
    ("sofa", "couch"),
    ("tvmonitor", "tv"),
)


def _compose_unicode(name: str) -> str:
    """Composed and decomposed accents are the same text, so they never distinguish two classes."""
    return unicodedata.normalize("NFC", name)


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _remove_separators(name: str) -> str:
    return re.sub(r"[\s_-]+", "", _compose_unicode(name)) or name


@lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Return the most tolerant comparison key: equal for `Traffic light`, `traffic_light` and `TrafficLight`."""
    return _remove_separators(_fold_case(name))


# From the strictest to the most tolerant.
_KEY_FUNCTIONS: tuple[Callable[[str], str], ...] = (str, _fold_case, _remove_separators, normalize_class_name)


def match_classes(names: Iterable[str], classes: Sequence[str], aliases: Aliases) -> dict[str, int]:
    """
    Return the index in `classes` of each of one dataset's `names` that has a match.

    An exact match takes precedence. Case and separators are ignored only where that merges no two `names`, so
    `K` and `k` stay distinct. `aliases` apply only to a name without such a match, so a model with both `bike`
    and `bicycle` keeps them distinct. Raises DGODError if a name has several equally close matches.
    """
    composed_names = {name: _compose_unicode(name) for name in names}
    unique_names = list(dict.fromkeys(composed_names.values()))
    indices = {_compose_unicode(name): index for index, name in enumerate(classes)}
    alias_targets = _parse_aliases(aliases)
    candidates = _find_candidates(unique_names, indices)
    alias_terms = _find_candidates(unique_names, [*alias_targets, *alias_targets.values()])
    ambiguous_names, ambiguous_aliases = _find_ambiguous_names(candidates), _find_ambiguous_names(alias_terms)
    for name in unique_names:
        if name in candidates and name not in ambiguous_names:
            continue
        alias_matches = _resolve_aliases(alias_terms.get(name, ()), alias_targets, indices)
        if len(alias_matches) == 1 and name not in ambiguous_aliases:
            candidates[name] = alias_matches
        elif matches := candidates.get(name, alias_matches):
            variants = [other for other in unique_names if normalize_class_name(other) == normalize_class_name(name)]
            raise DGODError(
                f"The dataset's classes {variants} have no unique match among the classes {matches}. Use the exact "
                f"spelling, or add a pair for each to DGOD.DATA.ALIASES, such as {(name, matches[0])}."
            )
    return {name: indices[candidates[key][0]] for name, key in composed_names.items() if key in candidates}


def merge_classes(class_lists: Iterable[Iterable[str]], aliases: Aliases) -> tuple[str, ...]:
    """Return all classes of the first dataset, then those of each later one that match no earlier class."""
    merged: dict[str, str] = {}
    for names in map(list, class_lists):
        matches = match_classes(names, list(merged.values()), aliases)
        for name in names:
            if name not in matches:
                merged.setdefault(_compose_unicode(name), name)
    return tuple(merged.values())


def _find_candidates(names: Sequence[str], targets: Iterable[str]) -> dict[str, list[str]]:
    """Return the closest `targets` of each name. A target that is matched is excluded from more tolerant keys."""
    candidates: dict[str, list[str]] = {}
    remaining_targets = list(dict.fromkeys(targets))
    for compute_key in _KEY_FUNCTIONS:
        targets_by_key: dict[str, list[str]] = {}
        for target in remaining_targets:
            targets_by_key.setdefault(compute_key(target), []).append(target)
        for name in names:
            if name not in candidates and (matches := targets_by_key.get(compute_key(name))):
                candidates[name] = matches
        matched_targets = {target for matches in candidates.values() for target in matches}
        remaining_targets = [target for target in remaining_targets if target not in matched_targets]
    return candidates


def _find_ambiguous_names(candidates: dict[str, list[str]]) -> set[str]:
    """Return the names that have several candidates, or the same candidate as another name."""
    name_counts = Counter(target for matches in candidates.values() for target in matches)
    return {name for name, matches in candidates.items() if len(matches) > 1 or name_counts[matches[0]] > 1}


def _resolve_aliases(terms: Sequence[str], alias_targets: dict[str, str], classes: Iterable[str]) -> list[str]:
    """Return the `classes` that match the alias target of `terms`, or else another alias of that target."""
    targets = [alias_targets[term] for term in terms if term in alias_targets]
    synonyms = [alias for alias, target in alias_targets.items() if target in (*terms, *targets) and alias not in terms]
    for spellings in (targets, synonyms):
        if matches := {name for term in spellings for name in _find_candidates([term], classes).get(term, ())}:
            return sorted(matches)
    return []


def _parse_aliases(aliases: Aliases) -> dict[str, str]:
    for pair in aliases:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DGODError(
                f"DGOD.DATA.ALIASES contains {pair!r}, but takes pairs, such as (('pedestrian', 'person'),)."
            )
    return {_compose_unicode(str(name)): _compose_unicode(str(target)) for name, target in aliases}
