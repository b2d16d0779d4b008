#!/usr/bin/env bash
# From the checkout, with the dependencies installed or in .venv:
#
#   CONFIG_FILE=llama_70b.toml sbatch --nodes 8 scripts/train.slurm [--section.key value ...]
#
# Five minutes before the time limit the ranks save and stop. Submit the same command to go on.
#SBATCH --job-name=torchtitan_like
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail
ROOT="$SLURM_SUBMIT_DIR" # Slurm runs a copy of this file, so its own path says nothing
source "$ROOT/scripts/environment.sh"
use_environment

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
export PYTORCH_ALLOC_CONF="${PYTORCH_ALLOC_CONF:-expandable_segments:True}"
# torchrun gives the ranks this long to save after a signal. Before torch 2.13 it is always 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}"
# A restart after a failed rank resumes from the last checkpoint.
exec srun "$PYTHON" -m torch.distributed.run \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "${NGPU:-gpu}" \
    --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" \
    --rdzv_endpoint "${nodes[0]}:${MASTER_PORT:-29500}" --max_restarts "${MAX_RESTARTS:-3}" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$ROOT/train.py" --job.config_file "${CONFIG_FILE:?name a config in CONFIG_FILE}" "$@"
