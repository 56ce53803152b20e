import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from dgod_d2 import load_config
from dgod_d2.config import CONFIG_SECTIONS, flatten


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "scripts/generate_config_reference.py")))


def test_the_page_is_up_to_date(generator):
    page = generator.PAGE_PATH.read_text(encoding="utf-8")
    assert page == generator.generate_page(), "Run `python scripts/generate_config_reference.py`."


def test_every_section_and_key_has_a_description(generator):
    sections = list(generator.iterate_sections())
    assert [section.title for section in sections if not section.description] == []
    assert [row.key for section in sections for row in section.keys if not row.description] == []


def test_every_builtin_key_is_listed_with_its_default(generator, monkeypatch):
    builtin_sections = [function for function in CONFIG_SECTIONS if function.__module__.startswith("dgod_d2.")]
    monkeypatch.setattr("dgod_d2.config.CONFIG_SECTIONS", builtin_sections)
    expected = dict(flatten(load_config().DGOD, "DGOD.")) | {"DATASETS.UNLABELED": ()}
    assert {row.key: row.default for section in generator.iterate_sections() for row in section.keys} == expected


def test_a_comment_describes_only_the_assignment_below_it_or_on_its_lines(generator, tmp_path):
    source = "# first\n# second\na = 1\nb = '#'\nc = (\n    3,\n)  # trailing\nd = 4\n"
    (tmp_path / "section.py").write_text(source)
    comments = generator.read_assignment_comments(str(tmp_path / "section.py"))
    assert [comments[line] for line in (3, 4, 5, 8)] == ["first second", "", "trailing", ""]
