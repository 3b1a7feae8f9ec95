# shellcheck shell=bash
# Sets LOCKSTEP, unless it is set: to the program that was built or installed with this file, or else
# to the one on the PATH. `lockstep supervise --help` has the rest.

if [[ -z ${LOCKSTEP:-} ]]; then
  LOCKSTEP=$(dirname "${BASH_SOURCE[0]}")/../build/lockstep
  [[ -x $LOCKSTEP ]] || LOCKSTEP=$(dirname "${BASH_SOURCE[0]}")/../../../bin/lockstep
  [[ -x $LOCKSTEP ]] || LOCKSTEP=lockstep
fi
