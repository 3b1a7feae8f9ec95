#!/usr/bin/env bash
# Runs selftest and bench on the nodes that you will train on. It takes GPUs if it is given any.
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --cpus-per-task 8 slurm/check.sbatch
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=15
set -euo pipefail

# Slurm runs a copy of this file, and knows where the original is.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -nE '0,/Command=/s/^ *Command=(.*\.sbatch).*/\1/p')
# shellcheck source=slurm/common.sh
source "$(dirname "$script")/common.sh"

"$LOCKSTEP" supervise selftest "$@"
"$LOCKSTEP" supervise bench "$@"
