#!/usr/bin/env bash
# Train on this machine, installing the dependencies first if they are missing.
#
#   NGPU=8 CONFIG_FILE=llama_8b.toml LOG_RANK=0,7 ./run_llama_train.sh [--section.key value ...]
#
# The defaults are every GPU (or one CPU process), debug_model.toml, and rank 0.
set -euo pipefail
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
source "$ROOT/scripts/environment.sh"
use_environment

if [[ -z "${NGPU:-}" ]] && command -v nvidia-smi >/dev/null; then
    NGPU="$("$PYTHON" -c 'import torch; print(torch.cuda.device_count() or 1)')"
fi
if [[ ! "${NGPU:=1}" =~ ^[1-9][0-9]*$ ]]; then
    echo "error: NGPU is '$NGPU'. Set it to the number of ranks: 1 or more, also on a CPU." >&2
    exit 1
fi

export LOG_RANK="${LOG_RANK:-0}"
export PYTORCH_ALLOC_CONF="${PYTORCH_ALLOC_CONF:-expandable_segments:True}" # less fragmentation
exec "$PYTHON" -m torch.distributed.run --standalone --nproc_per_node "$NGPU" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$ROOT/train.py" --job.config_file "${CONFIG_FILE:-debug_model.toml}" "$@"
