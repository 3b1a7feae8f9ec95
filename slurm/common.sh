# shellcheck shell=bash
# What the batch scripts beside this file share. supervise.sh lists more variables.
#
#   LOCKSTEP_LAUNCHER   srun or mpirun. Default: srun, if it has PMIx.

# shellcheck source=slurm/supervise.sh
source "$(dirname "${BASH_SOURCE[0]}")/supervise.sh"

if [[ -z ${LOCKSTEP_LAUNCHER:-} ]]; then
  LOCKSTEP_LAUNCHER=mpirun
  [[ $(srun --mpi=list 2>&1) != *pmix* ]] || LOCKSTEP_LAUNCHER=srun
fi
all_nodes=("$HOSTNAME")
[[ -z ${SLURM_JOB_NODELIST:-} ]] || mapfile -t all_nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
nodes=("${all_nodes[@]}")

# Runs the program on the nodes that are in use.
launch() {
  local each=${SLURM_NTASKS_PER_NODE:-1} tasks ranks list placed=()
  local program=("$LOCKSTEP" "$1" --threads "${SLURM_CPUS_PER_TASK:-1}" "${@:2}")
  tasks=${SLURM_NTASKS:-$((${#all_nodes[@]} * each))}
  ranks=$(ranks_for $((tasks * ${#nodes[@]} / ${#all_nodes[@]})) "$@")
  if ((ranks < tasks)); then
    each=$(((tasks + ${#all_nodes[@]} - 1) / ${#all_nodes[@]}))
    local used=("${nodes[@]:0:(ranks + each - 1) / each}")
    list=$(IFS=, && echo "${used[*]}")
    placed=(--nodes="${#used[@]}" --ntasks="$ranks" --nodelist="$list")
  fi
  if [[ $LOCKSTEP_LAUNCHER == srun ]]; then
    supervise srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
      "${placed[@]}" "${program[@]}"
  else
    # mpirun takes its nodes from these.
    [[ -z ${list:-} ]] || local -x SLURM_NODELIST=$list SLURM_TASKS_PER_NODE="$each(x${#used[@]})"
    supervise mpirun --bind-to none -np "$ranks" --map-by slot "${program[@]}"
  fi
}

# shellcheck disable=SC2317  # those_that_answer calls it.
node_answers() { timeout -k 2 10 srun --overlap --input=none --mpi=none --nodes=1 --ntasks=1 --nodelist="$1" true; }

# Slurm does not count a job that was cancelled as running. A node that is cut off keeps asking: if
# its script ended, the job would count as failed once the node is back.
is_running() {
  local answer
  until answer=$(scontrol show job "$1" 2>&1) || [[ $answer == *"Invalid job id"* ]]; do sleep 5; done
  [[ $answer == *JobState=RUNNING* ]]
}

requeue() {
  is_running "$1" || return 0
  echo "Requeueing job $1." >&2
  scontrol requeue "$1"
}

# Runs on another node, and requeues the job if the first node falls silent. Under --no-kill,
# Slurm 22 would leave such a job running without its script.
# shellcheck disable=SC2317  # post_deputies sends it there.
deputy() {
  local first=$1 job=$2 status=0
  trap '' USR1
  node_answers "$first" || return 0  # Then it could not tell a lost node either.
  while ((status != 1)); do          # 1 is the end of the input.
    read -r -t 20 && continue || status=$?
    if is_running "$job" && ! node_answers "$first" && ! node_answers "$first"; then requeue "$job"; fi
  done
}

post_deputies() {
  local chosen=("${nodes[@]:1:2}")
  [[ -z ${deputies:-} ]] || kill "$deputies" 2>/dev/null || true
  ((${#chosen[@]} > 0)) || return 0
  srun --overlap --gres=none --mem=0 --mpi=none --job-name=deputy --nodes=${#chosen[@]} \
    --ntasks=${#chosen[@]} --nodelist="$(IFS=, && echo "${chosen[*]}")" \
    bash -c "$(declare -f deputy node_answers is_running requeue); deputy \"\$@\" &>/dev/null" - "${all_nodes[0]}" "$1" \
    < <(while echo; do sleep 5; done 2>/dev/null) &>/dev/null &
  deputies=$!
}

# Trains. After a lost rank it goes on with the nodes that still answer. It requeues the job if too
# few do, or if the run stopped with a checkpoint.
train() {
  # One task of an array has the array's own job id, which scontrol takes for all of its tasks.
  local status job=$SLURM_JOB_ID fewest=${LOCKSTEP_MIN_NODES:-$(((${#all_nodes[@]} + 1) / 2))}
  [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  out=$(out_folder "" "$@")
  while true; do
    post_deputies "$job"
    launch train "$@" && status=0 || status=$?
    if ! lost_a_rank "$status"; then
      ((status != 75)) || requeue "$job"
      return "$status"
    fi
    is_running "$job" && may_restart || return 1
    export SLURM_OVERLAP=1  # The old step keeps its CPUs for as long as Slurm waits for the lost node.
    mapfile -t nodes < <(those_that_answer node_answers "${all_nodes[@]}")
    if $signalled || ((${#nodes[@]} < fewest || ${#nodes[@]} == 0)); then
      echo "A rank was lost, and ${#nodes[@]} of ${#all_nodes[@]} nodes answer." >&2
      requeue "$job"
      return 1
    fi
    echo "A rank was lost. Starting again on ${#nodes[@]} of ${#all_nodes[@]} nodes: ${nodes[*]}" >&2
  done
}
