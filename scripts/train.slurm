#!/usr/bin/env bash
# From the checkout, with the dependencies installed or in .venv:
#
#   CONFIG_FILE=llama_70b.toml sbatch --nodes 8 scripts/train.slurm [--section.key value ...]
#
# Half an hour before the time limit the ranks finish their step, save and stop. Submit the same
# command to go on. A small or short job needs less: sbatch --signal B:USR1@300 ...
#SBATCH --job-name=torchtitan_like
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@1800
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
ROOT="$SLURM_SUBMIT_DIR" # Slurm runs a copy of this file, so its own path says nothing
source "$ROOT/scripts/environment.sh"
use_environment

# A node's name in Slurm need not be one that the network knows.
first_address=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
export PYTORCH_ALLOC_CONF="${PYTORCH_ALLOC_CONF:-expandable_segments:True}"
# After scancel or a preemption, torchrun gives the ranks this long to save, if Slurm does. Before
# torch 2.13 it is always 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}"

# The warning of the time limit goes past torchrun, which would not wait for a long save, straight
# to the ranks on this node. They tell the others. It would kill a rank that does not catch it, as
# with checkpoints off, and torchrun would start the run over.
export BATCH_NODE="$SLURMD_NODENAME"
pid_file="${TMPDIR:-/tmp}/torchrun-$SLURM_JOB_ID.pid" # only this node writes it: TMPDIR may be shared
note_pid='[ "$SLURMD_NODENAME" != "$BATCH_NODE" ] || echo $$ > "$0"; exec "$@"'
warn_ranks() {
    for pid in $(pgrep -P "$(cat "$pid_file")"); do
        caught=$(awk '/^SigCgt/ { print $2 }' "/proc/$pid/status")
        if ((16#${caught:-0} >> ($(kill -l USR1) - 1) & 1)); then kill -USR1 "$pid"; fi
    done
}
trap 'warn_ranks || true' USR1
trap 'rm -f "$pid_file"' EXIT

# A node's one task starts all of its ranks, so it must not be bound to one core, as some sites do.
# Nodes wait for the first one's store as long as cold imports can take. A restart after a failed
# rank resumes from the last checkpoint.
srun --kill-on-bad-exit=1 --cpu-bind=none bash -c "$note_pid" "$pid_file" \
    "$PYTHON" -m torch.distributed.run \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "${NGPU:-gpu}" \
    --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" --rdzv_conf read_timeout=600 \
    --rdzv_endpoint "$first_address:${MASTER_PORT:-29500}" --max_restarts "${MAX_RESTARTS:-3}" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$ROOT/train.py" --job.config_file "${CONFIG_FILE:?name a config in CONFIG_FILE}" "$@" &
step=$!
trap : TERM # srun gets its own, and this script must outlive it
# A signal ends a wait early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step"
