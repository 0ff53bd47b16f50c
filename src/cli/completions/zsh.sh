#compdef vramp
# `vramp __complete` prints the candidates, or fails where a path goes.
_vramp() {
  local found
  if ! found=$(command vramp __complete "${(@Q)words[2,CURRENT]}" 2>/dev/null); then
    _files
  elif [[ -n $found ]]; then
    compadd -- "${(@f)found}"
  fi
}
if [[ $funcstack[1] == _vramp ]]; then _vramp "$@"; else compdef _vramp vramp; fi
