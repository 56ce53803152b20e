"""Package discovery, which pyproject.toml cannot combine with shipping `configs/` as `dgod_d2.configs`."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["dgod_d2*"]), "dgod_d2.configs"],
    package_dir={"dgod_d2.configs": "configs"},
    package_data={"dgod_d2": ["py.typed", "**/*.html", "**/*.yaml"], "dgod_d2.configs": ["**/*.yaml"]},
)
