"""Prompt chains (Zhang et al., CVPR 2025, section 3.1): words, then a phrase, then a sentence."""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor
from torch.nn import functional as F

from dgod_d2.errors import DGODError

VOCABULARY_DIRECTORY = Path(__file__).with_name("vocabularies")
DEPTHS = range(1, 6)
_TYPE_NAMES: dict[type, str] = {str: "text", list: "list", dict: "mapping"}


class Chain(NamedTuple):
    """The prompts of one style, from words to a sentence, and those of the source domain."""

    words: tuple[str, ...]
    phrase: str
    sentence: str
    details: tuple[str, ...]  # further words, for depth 4
    template: str  # the sentence inside a template, for depth 5
    source: tuple[str, ...]  # the same steps for the source domain: its words, then its sentence

    def get_texts(self, depth: int) -> tuple[str, ...]:
        """Return the texts whose embeddings are summed at `depth`. Depth 1 is the single-step prompt."""
        steps = [(*self.words, self.phrase), (self.sentence,), self.details, (self.template,)]
        return sum(steps[: depth - 1], ()) or (self.sentence,)


def read_chains(entries: Sequence[str], count: int) -> list[Chain]:
    """Read `count` chains, alternating between `entries`. They do not depend on SEED, so runs can reuse a bank."""
    if not entries:
        raise DGODError(f"DGOD.SECOT.STYLES.PROMPTS is empty. Set it to YAML files or any of: {_list_vocabularies()}.")
    chains_by_entry = [_read_prompt_file(entry, math.ceil(count / len(entries))) for entry in entries]
    return [chain for group in zip(*chains_by_entry, strict=True) for chain in group][:count]


def embed_chains(chains: Sequence[Chain], depth: int, embed: Callable[[list[str]], Tensor]) -> tuple[Tensor, Tensor]:
    """
    Return the normalized embeddings [N, D] of `chains` (eq. 1-3) and of their source domains.

    `embed` maps M texts to embeddings [M, D].
    """
    groups = [chain.get_texts(depth) for chain in chains] + [chain.source for chain in chains]
    texts = sorted({text for group in groups for text in group})
    embedded = dict(zip(texts, embed(texts), strict=True))
    sums = F.normalize(torch.stack([torch.stack([embedded[text] for text in group]).sum(0) for group in groups]))
    return sums[: len(chains)], sums[len(chains) :]


def _read_prompt_file(entry: str, count: int) -> list[Chain]:
    path = VOCABULARY_DIRECTORY / f"{entry}.yaml"
    if path.parent != VOCABULARY_DIRECTORY or not path.is_file():
        path = Path(entry).expanduser()
    try:
        # BaseLoader keeps every scalar a string; the default loader would convert `no` and `1900`.
        return _parse_chains(yaml.load(path.read_bytes(), yaml.BaseLoader), count)
    except OSError as error:
        raise DGODError(f"Cannot read prompts {entry}: {error.strerror}. Shipped: {_list_vocabularies()}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise DGODError(f"Prompts {path}: {error}") from error


def _parse_chains(content: Any, count: int) -> list[Chain]:
    source = (*_get_words(content, "source"), _get_text(content, "source_sentence"))
    template = _get_text(content, "template")
    if "chains" in content:
        written = [
            (_get_words(raw, "words"), _get_text(raw, "phrase"), _get_text(raw, "sentence"), _get_words(raw, "details"))
            for raw in _get_field(content, "chains", list)
        ]
        chain_fields = [written[index % len(written)] for index in range(count)]
    else:
        lists = {name: _get_words(content["words"], name) for name in _get_field(content, "words", dict)}
        chain_fields = []
        for combination in sample_word_combinations(lists, count):
            phrase, sentence = (_format_pattern(_get_text(content, key), combination) for key in ("phrase", "sentence"))
            *words, (last, detail) = combination.items()  # the last list holds details, which the sentence adds
            others = tuple(word for word in lists[last] if word != detail)
            details = (detail, *others[len(chain_fields) % len(others) :][:1]) if others else (detail,)
            chain_fields.append((tuple(word for _, word in words), phrase, sentence, details))
    return [Chain(*fields, _format_pattern(template, {"sentence": fields[2]}), source) for fields in chain_fields]


def sample_word_combinations(lists: dict[str, tuple[str, ...]], count: int) -> list[dict[str, str]]:
    """Sample `count` combinations, cycling through shuffles of each list so that few chains cover every word."""
    columns = {}
    for name, words in lists.items():
        rng = random.Random(name)
        columns[name] = [word for _ in range(math.ceil(count / len(words))) for word in rng.sample(words, len(words))]
    return [{name: column[index] for name, column in columns.items()} for index in range(count)]


def _format_pattern(pattern: str, words: dict[str, str]) -> str:
    for _, name, _, _ in Formatter().parse(pattern):
        if name is not None and name not in words:
            raise ValueError(f"{pattern!r} names {{{name}}}, which is none of: {', '.join(words)}.")
    return pattern.format_map(words)


def _get_field(mapping: Any, key: str, kind: type) -> Any:
    if not isinstance(mapping, dict) or not isinstance(mapping.get(key), kind) or not mapping[key]:
        raise ValueError(f"`{key}` must be a {_TYPE_NAMES[kind]} that is not empty.")
    return mapping[key]


def _get_text(mapping: Any, key: str) -> str:
    return _get_field(mapping, key, str)


def _get_words(mapping: Any, key: str) -> tuple[str, ...]:
    words = _get_field(mapping, key, list)
    if not all(isinstance(word, str) and word for word in words):
        raise ValueError(f"each entry of `{key}` must be a text.")
    return tuple(words)


def _list_vocabularies() -> str:
    return ", ".join(sorted(path.stem for path in VOCABULARY_DIRECTORY.glob("*.yaml")))
