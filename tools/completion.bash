# Bash completion for snug. Commands, options and choices come from --help, so they are never out of date.
_snug() {
    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} pattern
    if ((COMP_CWORD == 1)); then
        pattern='s/^  \([a-z]\+\) .*/\1/p'
    elif [[ $word == -* ]]; then
        pattern='s/^  .\{4\}\(--[A-Za-z0-9_-]*\).*/\1/p'
    elif [[ $previous =~ ^--[a-z-]+$ ]]; then
        pattern="y/|/,/; s/.* $previous \([a-z]\+,[a-z,]\+\) .*/\1/; T; y/,/ /; p"
    else
        return
    fi
    local help
    help=$("$1" "${COMP_WORDS[@]:1:COMP_CWORD > 1}" --help 2>/dev/null)
    mapfile -t COMPREPLY < <(compgen -W "$(sed -n "$pattern" <<<"$help")" -- "$word")
}

complete -o default -F _snug snug
