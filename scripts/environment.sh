# Sourced by run_llama_train.sh and scripts/test.sh, with ROOT set to the checkout.
#
# `use_environment [EXTRA]` sets PYTHON to an interpreter that has the project's dependencies:
# $PYTHON or python3 if that has them, and otherwise .venv, which it makes and fills.
# TORCH_VERSION picks the torch to install there, among those that the tests have passed on.

TESTED_TORCH=(2.13.0 2.11.0 2.12.1 2.14.1 2.15.0 2.16.0) # the first is the default

has_dependencies() {
    "$1" - "$ROOT/pyproject.toml" "$2" 2>/dev/null <<'PYTHON'
import sys, tomllib
from importlib.metadata import version
from packaging.requirements import Requirement

with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
for line in project["dependencies"] + project["optional-dependencies"].get(sys.argv[2], []):
    need = Requirement(line)
    if need.marker is None or need.marker.evaluate():
        assert need.specifier.contains(version(need.name), prereleases=True)
PYTHON
}

use_environment() {
    local extra="${1:-}" venv="$ROOT/.venv" shared="" torch="${TORCH_VERSION:-}"
    PYTHON="${PYTHON:-python3}"
    has_dependencies "$PYTHON" "$extra" && return
    if ! has_dependencies "$venv/bin/python" "$extra"; then
        if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: this needs Python 3.11 or later. Point PYTHON at one." >&2
            exit 1
        fi
        if [[ -n "$torch" && " ${TESTED_TORCH[*]} " != *" $torch "* ]]; then
            echo "error: TORCH_VERSION is $torch, but the tested ones are ${TESTED_TORCH[*]}." \
                "To try another, install it yourself and point PYTHON at that environment." >&2
            exit 1
        fi
        echo "Installing the dependencies into $venv. This happens once." >&2
        # A machine's own torch, as in NVIDIA's containers, is built for it: keep that one.
        "$PYTHON" -c 'import torch' 2>/dev/null && shared="--system-site-packages"
        [[ -n "$shared$torch" ]] || torch="${TESTED_TORCH[0]}"
        "$PYTHON" -m venv $shared "$venv"
        "$venv/bin/python" -m pip install --quiet ${torch:+"torch==$torch"} \
            --editable "$ROOT${extra:+[$extra]}" >&2
    fi
    PYTHON="$venv/bin/python"
}
