# shellcheck shell=bash disable=SC2034  # The callers read $signalled.
# Runs a launcher, and tells whether its job lost a rank. With or without Slurm.
#
#   LOCKSTEP                the program. Default: the one built or installed with this file, or on the PATH.
#   LOCKSTEP_MIN_NODES      the fewest nodes to go on with. Default: half of those at the start.
#   LOCKSTEP_MAX_RESTARTS   how often to start again without a new checkpoint. Default: 5.

if [[ -z ${LOCKSTEP:-} ]]; then
  LOCKSTEP=$(dirname "${BASH_SOURCE[0]}")/../build/lockstep
  [[ -x $LOCKSTEP ]] || LOCKSTEP=$(dirname "${BASH_SOURCE[0]}")/../../../bin/lockstep
  [[ -x $LOCKSTEP ]] || LOCKSTEP=lockstep
fi
signalled=false  # Whether the user or Slurm has asked for a stop.
out=""

# Usage: setting NAME DEFAULT ARGUMENTS...
# Prints the value that the arguments or their config file give to a flag.
setting() {
  local name=$1 value=$2 flag config="" given="" in_config
  shift 2
  while (($# > 0)); do
    flag=${1%%=*}
    if [[ $1 == *=* ]]; then set -- "${1#*=}" "${@:2}"; else shift; fi
    [[ $flag != "--$name" ]] || given=${1:-}
    [[ $flag != --config ]] || config=${1:-}
  done
  if [[ -f $config ]]; then
    in_config=$(tr -d '\r' <"$config" | sed -nE 's/^\s*'"$name"'\s*=\s*"?([^"#]*[^"# ]).*/\1/p')
    [[ $name != out || -z $in_config || $in_config == /* ]] || in_config=$(dirname "$config")/$in_config
    value=${in_config:-$value}
  fi
  echo "${given:-$value}"
}

out_folder() { setting out "$@"; }

# Usage: ranks_for SLOTS ARGUMENTS...
# A run cannot have more ranks than --shards.
ranks_for() {
  local shards
  shards=$(setting shards "$@")
  [[ $shards =~ ^[1-9][0-9]*$ ]] && ((shards < $1)) || shards=$1
  echo "$shards"
}

# Changes whenever the file does. Opening it makes NFS ask the server.
version_of() { { stat -c '%i %y' - <"$1"; } 2>/dev/null || true; }

# Prints the mark of a failure in the summary, "none" if it has no mark, or nothing if it is stale.
fresh_failure() {
  [[ -n $out && $(version_of "$out/summary.json") != "$summary_before" ]] || return 0
  sed -nE 's/^  "failure": "(.*)",?$/\1/p' "$out/summary.json" | grep . || echo none
}

# A launcher waits for minutes for a node that is gone. This ends it once rank 0 has marked the run
# as failed, or has stopped touching its lease, which it does every five seconds while it lives.
end_when_abandoned() {
  local launcher=$1 lease seen first still=0
  trap '' USR1 INT
  first=$(version_of "$out/.lease")
  seen=$first
  while sleep 1; do
    lease=$(version_of "$out/.lease")
    if [[ $lease == "$seen" && $seen != "$first" ]]; then still=$((still + 1)); else still=0; fi
    [[ $lease == "$seen" ]] || first=changed
    seen=$lease
    if ((still >= 40)) || [[ $(fresh_failure) == @(lost_rank|error) ]]; then break; fi
  done
  sleep 3
  kill -TERM "$launcher" && sleep 3 && kill -KILL "$launcher"
}

# Words have to tell where nothing else does: Open MPI 5's mpirun exits with 0 when it loses a node,
# and a run that fails before its first step writes no summary.
kind_of_message() {
  case $1 in
  *"has lost communication"*) echo lost ;;
  *"lockstep: error:"*) if [[ $1 =~ timeout|without\ a\ word|MPI_|NCCL ]]; then echo lost; else echo error; fi ;;
  esac
}

# Runs a launcher, and passes signals on as SIGUSR1, which leaves the ranks time to save. The shell
# can take a signal only while the launcher is in the background.
supervise() {
  local status heard reader launcher watcher="" interrupted=true
  summary_before=$(version_of "$out/summary.json")
  # Without keepalives, mpirun waits for a node that is cut off long after the ranks have given up.
  export {OMPI,PRTE}_MCA_oob_tcp_keepalive_{time=20,intvl=20,probes=6}
  heard=$(mktemp)
  exec 3> >(trap '' USR1 TERM INT && while IFS= read -r line; do
    printf '%s\n' "$line" >&2
    [[ ! -e $heard ]] || kind_of_message "$line" >>"$heard"
  done)
  reader=$!
  "$@" 2>&3 3>&- &
  launcher=$!
  exec 3>&-
  if [[ -n $out ]]; then
    end_when_abandoned "$launcher" &>/dev/null &
    watcher=$!
  fi
  trap 'interrupted=true signalled=true; kill -USR1 "$launcher" 2>/dev/null || true' USR1 TERM INT
  while $interrupted; do
    interrupted=false
    wait "$launcher" 2>/dev/null && status=0 || status=$?
  done
  trap 'signalled=true' USR1 TERM INT
  [[ -z $watcher ]] || { kill -KILL "$watcher" && wait "$watcher"; } 2>/dev/null || true
  timeout 3 tail --pid "$reader" -s 0.1 -f /dev/null || true
  first_message=$(head -n 1 "$heard")
  if ((status == 0)) && grep -q lost "$heard"; then status=1; fi
  rm -f "$heard"
  return "$status"
}

# Whether the start that has ended with this status lost a rank. If rank 0 could not say why it
# ended, it was lost itself. Statuses 126 and 127 say that a program could not be started.
lost_a_rank() {
  case $(fresh_failure):$1 in
  lost_rank:*) return 0 ;;
  error:* | *:0 | *:2 | *:75 | *:126 | *:127) return 1 ;;
  :*)
    [[ $first_message != error ]] || return 1
    [[ ! -d $out ]] || mark_as_lost
    ;;
  esac
}

mark_as_lost() {
  local step
  step=$(last_step)
  printf '{\n  "status": "failed",\n  "steps": %d,\n  "weights_digest": null,\n  "error": "%s",\n  "failure": "lost_rank"\n}\n' \
    "${step:-0}" "the job ended without a word from rank 0." >"$out/summary.json.new" || return 0
  mv "$out/summary.json.new" "$out/summary.json"
}

last_step() {
  find "$out/" -maxdepth 1 -name 'checkpoint-*.h5' -printf '%f\n' 2>/dev/null |
    sed -nE 's/^checkpoint-([0-9]+)\.h5$/\1/p' | sort -n | tail -n 1
}

# Counts the restarts since the last new checkpoint, in a file, since a requeued job forgets.
may_restart() {
  local count=0 step="" now
  now=at-$(last_step)
  mkdir -p "$out"
  [[ ! -f $out/restarts ]] || read -r step count <"$out/restarts" || true
  [[ $step == "$now" && $count =~ ^[0-9]+$ ]] || count=0
  if ((count >= ${LOCKSTEP_MAX_RESTARTS:-5})); then
    echo "Giving up: $count restarts in a row have saved no new checkpoint." >&2
    rm -f "$out/restarts"
    return 1
  fi
  echo "$now $((count + 1))" >"$out/restarts"
  export LOCKSTEP_RESTARTS=$((${LOCKSTEP_RESTARTS:-0} + 1))
}

# Usage: those_that_answer COMMAND HOSTS...
# Asks all hosts at once, and prints in their order those for which `COMMAND HOST` succeeds.
those_that_answer() {
  local asks=() host number=0
  for host in "${@:2}"; do
    "$1" "$host" &>/dev/null </dev/null &
    asks+=($!)
  done
  for host in "${@:2}"; do
    if wait "${asks[number++]}"; then echo "$host"; fi
  done
}
