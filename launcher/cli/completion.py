"""`launch completion`: the script that makes a shell complete our words, and the answers that it asks for."""

import argparse
import io
import re
import shlex
from contextlib import redirect_stdout, suppress
from importlib import import_module

from launcher.config.verbs import VERBS

# Each hands us the line up to the cursor, and completes file names where we offer nothing.
_SCRIPTS = {
    "bash": r"""_launch() {
    local line=${COMP_LINE:0:COMP_POINT} word offer
    word=${line##* }
    COMPREPLY=()
    while IFS= read -r offer; do
        COMPREPLY+=("${offer#"${word%"$2"}"}")  # bash replaces only what follows the last = or :
        [[ $offer == *[=.] ]] && compopt -o nospace
    done < <(launch completion --line="$line" 2>/dev/null)
    return 0
}
complete -o default -F _launch launch""",
    "zsh": r"""_launch() {
    local -a offers
    offers=(${(f)"$(launch completion --line="${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
    if (( $#offers )); then
        compadd -Q -S '' -- ${(M)offers:#*[=.]}
        compadd -Q -- ${offers:#*[=.]}
    else
        compset -P '*='
        _files
    fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _launch launch""",
    "fish": r"""function __launch_offers
    set -g __launch_found (launch completion --line=(commandline -cp | string collect) 2>/dev/null)
    test (count $__launch_found) -gt 0
end
complete -c launch -f -n __launch_offers -a '$__launch_found'""",
}
_OPTIONS = ("--cfg", "--config-dir", "--help", "--multirun", "--version")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launch completion",
        description="Print the script that completes verbs, keys and recipes.",
        epilog='In ~/.bashrc or ~/.zshrc: eval "$(launch completion SHELL)". '
        "In config.fish: launch completion fish | source",
    )
    parser.add_argument("shell", nargs="?", choices=list(_SCRIPTS))
    parser.add_argument("--line", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.line is not None:
        print("".join(f"{offer}\n" for offer in offers(options.line)), end="")
    elif options.shell:
        print(_SCRIPTS[options.shell])
    else:
        parser.error(f"name your shell: {', '.join(_SCRIPTS)}")
    return 0


def offers(line: str) -> list[str]:
    """What the last word of this line may become."""
    start, _, word = line.rpartition(" ")
    try:
        before = shlex.split(start)[1:]
    except ValueError:  # the cursor is within quotes
        return []
    return sorted({each for each in _candidates(before, word) if each.startswith(word)})


def _candidates(before: list[str], word: str) -> list[str]:
    verb = before[0] if before and before[0] in VERBS else None
    previous = before[-1] if before else ""
    if "--" in before or previous in ("--config-dir", "-cd"):
        return []
    if previous in ("--cfg", "-c"):
        return ["job"]
    if word.startswith("-"):
        return _options_of(verb) if verb else list(_OPTIONS)
    if verb == "completion":
        return list(_SCRIPTS)
    if verb in (None, "check") or (verb == "resume" and len(before) > 1):
        from launcher.config import key_offers

        return [*(() if before else VERBS), *key_offers.offers(word, _config_dirs(before))]
    return []


def _options_of(verb: str) -> list[str]:
    """From the verb's own help, so that there is no second list to keep."""
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        import_module(f"launcher.cli.{verb}").main(["--help"])
    return re.findall(r"(?m)^  (?:-\w+(?: \w+)?, )?(--[\w-]+)", text.getvalue())


def _config_dirs(words: list[str]) -> list[str]:
    parts = [part for word in words for part in word.split("=", 1)]
    return [value for name, value in zip(parts, parts[1:], strict=False) if name in ("--config-dir", "-cd")]
