# `vramp __complete` prints the candidates, or fails where a path goes.
function __vramp_complete
    set -l typed (commandline -ct | string unescape)
    command vramp __complete (commandline -opc)[2..-1] "$typed" 2>/dev/null
    or __fish_complete_path "$typed"
end
complete -c vramp -f -a '(__vramp_complete)'
