"""Recognition of split names, such as `Train`, `val2017` and `obj_test_data`, in file and directory names."""

import re
from functools import lru_cache

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_SPLIT_WORD = re.compile(
    r"(?:(?P<trainval>trainval)|(?P<train>train(?:ing)?)|(?P<val>(?:mini)?val(?:id|idate|idation)?)"
    r"|(?P<test>test(?:ing)?)|(?P<eval>eval(?:uation)?)|(?P<dev>dev)|(?P<holdout>holdout|heldout))"
    r"(?:set|data|images?|imgs?)?"
)
SPLIT_NAMES = frozenset(_SPLIT_WORD.groupindex)


def tokenize_name(name: str) -> list[str]:
    """The lowercase words and numbers of `name`, with each split name in its canonical spelling."""
    words = _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", name).lower())
    return [str(match.lastgroup) if (match := _SPLIT_WORD.fullmatch(word)) else word for word in words]


@lru_cache(maxsize=4096)
def find_split_name(path: str) -> str | None:
    """The first canonical split name in `path`: `val` for `images/Validation2017`."""
    return next((word for word in tokenize_name(path) if word in SPLIT_NAMES), None)


def is_split_name(name: str) -> bool:
    """Whether `name` is a split name and numbers only: true for `val2017`, false for `test_project`."""
    words = [word for word in tokenize_name(name) if not word.isdecimal()]
    return bool(words) and SPLIT_NAMES.issuperset(words)
