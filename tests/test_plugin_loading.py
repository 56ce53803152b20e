import os
import subprocess
import sys
from pathlib import Path

import pytest

from dgod_d2 import DGODError, config, load_config
from dgod_d2.plugin_loading import load_plugins

ROOT = Path(__file__).parents[1]
PLUGIN_SOURCE = """
from dgod_d2 import config_section

@config_section
def add_example_config(cfg):
    cfg.DGOD.EXAMPLE_WEIGHT = 1.0
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "example_plugin.py").write_text(source)
        (metadata_directory := tmp_path / "example-1.0.dist-info").mkdir()
        (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text("[dgod.plugins]\nexample = example_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)
        load_plugins.cache_clear()

    monkeypatch.setattr(config, "CONFIG_SECTIONS", list(config.CONFIG_SECTIONS))
    yield install
    sys.modules.pop("example_plugin", None)


def test_an_installed_package_adds_its_keys_without_being_imported(install_plugin):
    install_plugin(PLUGIN_SOURCE)
    assert load_config(None, ["DGOD.EXAMPLE_WEIGHT", "2"]).DGOD.EXAMPLE_WEIGHT == 2.0


@pytest.mark.parametrize(("source", "cause"), [("import absent_library", "absent_library"), ("def", "SyntaxError")])
def test_a_broken_plugin_is_named_with_its_error(install_plugin, source, cause):
    install_plugin(source)
    for _ in range(2):  # a failure is not cached as a success
        with pytest.raises(DGODError, match=f"example_plugin .*'example'.*{cause}.*uninstall"):
            load_config()


@pytest.mark.slow
@pytest.mark.parametrize("module", ["dgod_d2.config", "dgod_d2.inference.export", "dgod_d2.report"])
def test_builtin_plugins_load_from_a_submodule_without_distribution_metadata(module):
    """Otherwise a config that one program saved would not load in another."""
    code = (
        f"import importlib.metadata, sys, {module}\n"
        "importlib.metadata.distributions = lambda **options: []\n"
        "dgod_d2.config.load_config()\n"
        "print([getattr(module, '__file__', '') for module in list(sys.modules.values())])"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=environment)
    markers = (b"\n@config_section", b"_REGISTRY.register(")
    paths = [path for path in ROOT.glob("dgod_d2/**/*.py") if any(map(path.read_bytes().__contains__, markers))]
    assert paths and [path for path in paths if repr(str(path)) not in output.stdout] == []
