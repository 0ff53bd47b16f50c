# `vramp __complete` prints the candidates, or fails where a path goes.
_vramp() {
  local word words=() found joins=
  for word in "${COMP_WORDS[@]:1:COMP_CWORD}"; do
    word=${word#[\"\']}
    word=${word%[\"\']}
    # bash splits --device=cuda:0 into five words, and replaces only the last.
    if [[ ${#words[@]} -gt 0 && ($joins || $word == [=:]) ]]; then
      words[-1]+=${word//\\/}
    else
      words+=("${word//\\/}")
    fi
    [[ $word == [=:] ]] && joins=1 || joins=
  done
  local stays=${words[-1]%"${words[-1]##*[=:]}"}
  COMPREPLY=()
  if ! found=$(command vramp __complete "${words[@]}" 2>/dev/null); then
    compopt -o default -o bashdefault 2>/dev/null
  elif [[ -n $found ]]; then
    # Not by compgen -W, which would expand what is in a name.
    while IFS= read -r word; do
      printf -v word %q "${word#"$stays"}"
      COMPREPLY+=("$word")
    done <<<"$found"
  fi
}
complete -F _vramp vramp
