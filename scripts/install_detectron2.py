"""Installs the Python modules of a conda-forge Detectron2 build into the running interpreter's environment.

Usage: `python scripts/install_detectron2.py PREFIX`, where the conda prefix PREFIX contains that build.
"""

import shutil
import sys
import sysconfig
from pathlib import Path

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))

# The compiled extension is specific to one version of Python and torch. dgod_d2 calls none of its operators.
EXTENSION_REPLACEMENT = '''\
"""Replaces the compiled extension: rotated-box operators and deformable convolutions on CUDA are unavailable."""


def get_compiler_version():
    return "not compiled"


def get_cuda_version():
    return "not available"


def has_cuda():
    return False


def __getattr__(name):
    raise AttributeError(
        f"detectron2._C.{name} needs Detectron2's compiled extension, which this environment does not include. "
        "Install dgod_d2 into an environment with a full Detectron2 build."
    )
'''


def write_module(path: Path, source: str) -> None:
    """Replace the file at `path`, which may be a hard link into the installer's cache and must not be edited."""
    path.unlink(missing_ok=True)
    path.write_text(source, encoding="utf-8")


def patch_module(relative_path: str, replacements: dict[str, str]) -> None:
    """Replace each key of `replacements` by its value in a file under site-packages. Repeating it changes nothing."""
    path = SITE_PACKAGES / relative_path
    source = path.read_text(encoding="utf-8")
    for old, new in replacements.items():
        source = source.replace(old, new)
    write_module(path, source)


def install_detectron2(prefix: Path) -> None:
    """Copy Detectron2 from the conda `prefix` without its extension, and adapt it and fvcore to current libraries."""
    source = next(prefix.glob("lib/python*/site-packages/detectron2"))
    destination = SITE_PACKAGES / "detectron2"
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__", "_C.*"))
    write_module(destination / "_C.py", EXTENSION_REPLACEMENT)
    write_module(
        destination / "evaluation/fast_eval_api.py", "from pycocotools.cocoeval import COCOeval as COCOeval_opt\n"
    )
    # torch 2.16 has no TorchScript. These functions and classes compute the same values without it.
    patch_module("detectron2/modeling/box_regression.py", {"@torch.jit.script\n": ""})
    patch_module("detectron2/structures/keypoints.py", {"@torch.jit.script_if_tracing\n": ""})
    patch_module("fvcore/nn/focal_loss.py", {"torch.jit.script(": "("})
    # setuptools 82 has no pkg_resources.
    resource_lookup = 'pkg_resources.resource_filename(\n        "detectron2.model_zoo",'
    patch_module(
        "detectron2/model_zoo/model_zoo.py",
        {"import pkg_resources\n": "", resource_lookup: "os.path.join(os.path.dirname(__file__),"},
    )


if __name__ == "__main__":
    install_detectron2(Path(sys.argv[1]))
