#!/usr/bin/env bash
# Run the checks, installing what they need if it is missing.
#
#   scripts/test.sh              lint, types and all tests
#   scripts/test.sh quick        the tests that take under a minute together
#   scripts/test.sh parity [--ranks N] [--section.key=value ...]
#                                each technique against one process, with these settings, in about
#                                a minute; with --ranks, every layout of at most N ranks (up to 8)
#   scripts/test.sh gpus [ARGS...]
#                                on this node's GPUs: each layout's gradients against one GPU's,
#                                and then `benchmark.py scaling ARGS...`
#   scripts/test.sh ARGS...      pytest ARGS..., such as tests/gpu
set -euo pipefail
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
source "$ROOT/scripts/environment.sh"
use_environment test
cd "$ROOT"

if [[ "${1:-}" == quick ]]; then
    # All of tests/distributed is marked slow, so collecting it would only cost its imports.
    exec "$PYTHON" -m pytest -q -n 2 --dist loadfile -m "not slow" \
        --ignore tests/gpu --ignore tests/distributed "${@:2}"
elif [[ "${1:-}" == parity ]]; then
    shift
    if [[ "${1:-}" == --ranks || "${1:-}" == --ranks=* ]]; then
        [[ "$1" == *=* ]] || { shift; set -- "--ranks=${1:-}" "${@:2}"; }
        export PARITY_RANKS="${1#*=}"
        shift
        [[ "$PARITY_RANKS" =~ ^[1-9][0-9]*$ ]] ||
            { echo "error: --ranks takes a number from 1 up, such as 2." >&2; exit 2; }
    fi
    PARITY_FLAGS="$(printf '%s\n' "$@")" exec "$PYTHON" -m pytest -q --tb=short -rfs \
        tests/distributed/test_layouts.py::test_{the_model_trains_at_all,matches_one_process}
elif [[ "${1:-}" == gpus ]]; then
    "$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
        { echo "error: torch finds no GPU. On a CPU, run scripts/test.sh parity." >&2; exit 1; }
    "$PYTHON" -m pytest -q --tb=short tests/gpu/test_layouts_bf16.py
    exec "$PYTHON" scripts/benchmark.py scaling "${@:2}"
elif [[ $# -gt 0 ]]; then
    exec "$PYTHON" -m pytest "$@"
fi
"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
# At a low priority, mypy takes the time in which the tests only wait, as for a timeout.
nice -n 19 "$PYTHON" -m mypy &
# A file's tests share their launches, so they stay on one worker. The slow files come first.
"$PYTHON" -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder
wait $!
