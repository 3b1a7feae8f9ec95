#!/usr/bin/env bash
# Trains once for each seed of a job array, into OUT/seed-N. It takes GPUs if it is given any.
#   sbatch --array 1-5 --gpus-per-node 1 slurm/seeds.sbatch --config my.ini
#SBATCH --job-name=lockstep
#SBATCH --array=1-3
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

# Slurm runs a copy of this file, and knows where the original is.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -nE '0,/Command=/s/^ *Command=(.*\.sbatch).*/\1/p')
# shellcheck source=slurm/common.sh
source "$(dirname "$script")/common.sh"

exec "$LOCKSTEP" supervise --array-seeds train "$@"
