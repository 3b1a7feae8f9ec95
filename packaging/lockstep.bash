# shellcheck shell=bash
# Completion for lockstep. It asks the program's own help, so it knows every flag and choice.

_lockstep() {
  local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} choices
  if ((COMP_CWORD == 1)); then
    choices="$("$1" --help | sed -nE '/^Commands:/,/^$/s/^  ([a-z]+) .*/\1/p') --help --version"
  elif [[ $word == -* ]]; then
    choices=$("$1" "${COMP_WORDS[1]}" --help 2>/dev/null | sed -nE 's/^  (--[a-z0-9-]+).*/\1/p')
  else
    choices=$("$1" "${COMP_WORDS[1]}" --help 2>/dev/null |
      awk -v flag="$before" '/^  --/ && $1 == flag && $2 ~ /\|/ { print $2 }' | tr '|' '\n' | grep -v '[A-Z]')
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _lockstep lockstep
