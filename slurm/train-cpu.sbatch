#!/usr/bin/env bash
# Trains on CPU nodes, and goes on after preemption, the time limit or the loss of a node.
#   sbatch --nodes 4 --cpus-per-task 32 slurm/train-cpu.sbatch --config my.ini
# It takes one rank a node. With --ntasks-per-node=1, Slurm 22 would give a range its fewest nodes.
#SBATCH --job-name=lockstep
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

# Slurm runs a copy of this file, and knows where the original is.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -nE '0,/Command=/s/^ *Command=(.*\.sbatch).*/\1/p')
# shellcheck source=slurm/common.sh
source "$(dirname "$script")/common.sh"

exec "$LOCKSTEP" supervise train --device cpu "$@"
