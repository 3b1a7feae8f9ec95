#!/usr/bin/env bash
# Trains on GPU nodes, and goes on after preemption, the time limit or the loss of a node.
#   sbatch --nodes 4 --time 12:00:00 slurm/train.sbatch --config my.ini
# For nodes with another number of GPUs, give sbatch both --ntasks-per-node and --gpus-per-node.
# Each rank needs several CPUs: one launches, and others run NCCL, prepare batches and save.
#SBATCH --job-name=lockstep
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

# Slurm runs a copy of this file, and knows where the original is.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -nE '0,/Command=/s/^ *Command=(.*\.sbatch).*/\1/p')
# shellcheck source=slurm/common.sh
source "$(dirname "$script")/common.sh"

exec "$LOCKSTEP" supervise train --device cuda "$@"
