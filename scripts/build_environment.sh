#!/usr/bin/env bash
# Builds or updates .conda/: Python from conda-forge, the latest libraries from PyPI, and Detectron2's Python modules.
# Each stage writes a stamp file last, so an interrupted stage runs again and a current one is skipped.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix="$PWD/.conda"
python_version="$(cat .python-version)"

create_prefix() {
    "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

has_stamp() {
    [[ -x "$prefix/bin/python" && -f "$prefix/$1" && "$(cat "$prefix/$1")" == "$2" ]]
}

# Installed scripts contain the absolute prefix, so a moved clone needs a new environment.
python_stamp="$python_version $(pwd -P)"
if ! has_stamp .python-stamp "$python_stamp" || [[ -e "$prefix/.installing" ]]; then
    if ! conda="$(command -v micromamba || command -v mamba || command -v conda)"; then
        echo "No micromamba, mamba or conda found: get one from https://github.com/conda-forge/miniforge" >&2
        exit 1
    fi
    echo "Building a Python $python_version environment in $prefix"
    rm -f "$prefix/.python-stamp"
    rm -rf "$prefix"
    create_prefix "$prefix" "python=$python_version" pip uv
    # Detectron2 is not on PyPI, and conda-forge builds it only for earlier versions of Python and torch.
    create_prefix "$prefix/share/detectron2" --no-deps "detectron2=0.6=cpu*"
    echo "$python_stamp" >"$prefix/.python-stamp"
fi

library_stamp="$(cat pyproject.toml setup.py scripts/build_environment.sh scripts/install_detectron2.py | cksum)"
if ! has_stamp .library-stamp "$library_stamp"; then
    echo "Installing libraries in $prefix"
    # A partly installed library can look complete to the installer, so this marker forces a full rebuild.
    touch "$prefix/.installing"
    # Without bytecode, every command compiles torch again wherever Python cannot write its cache.
    "$prefix/bin/uv" pip install --quiet --python "$prefix/bin/python" --upgrade --compile-bytecode \
        --group detectron2 --editable ".[dev]"
    "$prefix/bin/python" scripts/install_detectron2.py "$prefix/share/detectron2"
    echo "$library_stamp" >"$prefix/.library-stamp"
    rm "$prefix/.installing"
fi
