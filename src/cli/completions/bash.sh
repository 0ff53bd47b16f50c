# `vramp __complete` prints the candidates, or fails where a path goes.
_vramp() {
  local word words=() found
  for word in "${COMP_WORDS[@]:1:COMP_CWORD}"; do
    word=${word#[\"\']}
    word=${word%[\"\']}
    words+=("${word//\\/}")
  done
  COMPREPLY=()
  if ! found=$(command vramp __complete "${words[@]}" 2>/dev/null); then
    compopt -o default -o bashdefault 2>/dev/null
  elif [[ -n $found ]]; then
    # Not by compgen -W, which would expand what is in a name.
    while IFS= read -r word; do
      printf -v word %q "$word"
      COMPREPLY+=("$word")
    done <<<"$found"
  fi
}
complete -F _vramp vramp
