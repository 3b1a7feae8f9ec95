# shellcheck shell=bash
# What the batch scripts beside this file share.
#
#   LOCKSTEP            the program. Default: the one built or installed with this file, or on the PATH.
#   LOCKSTEP_LAUNCHER   srun or mpirun. Default: srun, if it has PMIx.

if [[ -z ${LOCKSTEP:-} ]]; then
  LOCKSTEP=$(dirname "${BASH_SOURCE[0]}")/../build/lockstep
  [[ -x $LOCKSTEP ]] || LOCKSTEP=$(dirname "${BASH_SOURCE[0]}")/../../../bin/lockstep
  [[ -x $LOCKSTEP ]] || LOCKSTEP=lockstep
fi
if [[ -z ${LOCKSTEP_LAUNCHER:-} ]]; then
  LOCKSTEP_LAUNCHER=mpirun
  [[ $(srun --mpi=list 2>&1) != *pmix* ]] || LOCKSTEP_LAUNCHER=srun
fi

# Runs the program on all tasks, and passes Slurm's signals on as SIGUSR1, which leaves it time to
# save. The shell can take a signal only while the launcher is in the background.
launch() {
  local threads=(--threads "${SLURM_CPUS_PER_TASK:-1}") status lost_node="" watcher
  if [[ $LOCKSTEP_LAUNCHER == srun ]]; then
    srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
      "$LOCKSTEP" "$1" "${threads[@]}" "${@:2}" &
  else
    # Without keepalives, mpirun waits for a node that is cut off long after the ranks have given up.
    export {OMPI,PRTE}_MCA_oob_tcp_keepalive_{time=20,intvl=20,probes=6}
    # Open MPI 5's mpirun exits with 0 when it loses a node, so its words have to tell.
    lost_node=$(mktemp)
    exec 3> >(trap '' USR1 TERM INT && while IFS= read -r line; do
      printf '%s\n' "$line" >&2
      [[ $line != *"has lost communication"* ]] || echo >"$lost_node"
    done)
    watcher=$!
    mpirun --bind-to none -np "${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))}" \
      --map-by slot "$LOCKSTEP" "$1" "${threads[@]}" "${@:2}" 2>&3 3>&- &
    exec 3>&-
  fi
  local launcher=$! interrupted=true
  trap 'interrupted=true; kill -USR1 "$launcher" 2>/dev/null' USR1 TERM
  while $interrupted; do
    interrupted=false
    wait "$launcher" && status=0 || status=$?
  done
  trap '' USR1 TERM
  if [[ -n $lost_node ]]; then
    timeout 5 tail --pid "$watcher" -s 0.1 -f /dev/null || true
    [[ $status != 0 || ! -s $lost_node ]] || status=1
    rm -f "$lost_node"
  fi
  return "$status"
}

# Trains, and requeues the job if it stopped with a checkpoint. Slurm does not count a job that was
# cancelled as running.
train() {
  # One task of an array has the array's own job id, which scontrol takes for all of its tasks.
  local status=0 job=$SLURM_JOB_ID
  [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  launch train "$@" || status=$?
  if ((status == 75)) && [[ $(scontrol show job "$job") == *JobState=RUNNING* ]]; then
    echo "Requeueing job $job." >&2
    scontrol requeue "$job"
  fi
  return "$status"
}

# Prints the folder that the arguments or their config file give as --out, or else the first argument.
out_folder() {
  local out=$1 flag config="" given="" in_config
  shift
  while (($# > 0)); do
    flag=${1%%=*}
    if [[ $1 == *=* ]]; then set -- "${1#*=}" "${@:2}"; else shift; fi
    [[ $flag != --out ]] || given=${1:-}
    [[ $flag != --config ]] || config=${1:-}
  done
  if [[ -f $config ]]; then
    in_config=$(tr -d '\r' <"$config" | sed -nE 's/^\s*out\s*=\s*"?([^"#]*[^"# ]).*/\1/p')
    [[ -z $in_config || $in_config == /* ]] || in_config=$(dirname "$config")/$in_config
    out=${in_config:-$out}
  fi
  echo "${given:-$out}"
}
