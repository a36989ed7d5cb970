#!/bin/bash
# As slurm.sbatch, with the torch engine and one GPU for each worker, which sees it as GPU:0.
#
#   sbatch --nodes=2 --ntasks-per-node=4 deploy/slurm-gpu.sbatch train.py
#
# Submit it from an environment that has eagerly with its torch extra, and that the nodes can read.
#SBATCH --job-name=eagerly
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-task=1
set -euo pipefail
: "${1:?name the script to run: sbatch slurm-gpu.sbatch SCRIPT [ARGS]}"

EAGERLY_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export EAGERLY_TOKEN

srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" --gpus-per-task=1 \
  eagerly worker --engine torch --threads "$SLURM_CPUS_PER_TASK" --allow-code --allow-path "$PWD" &

python "$@"
