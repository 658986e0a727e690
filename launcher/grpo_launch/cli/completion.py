"""Tab completion, made from the parser and the tables. The scripts start no Python, so they answer at once."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from grpo_launch.catalog import every_rule
from grpo_launch.cli.arguments import SHELLS, SUBCOMMANDS, own_flags
from grpo_launch.config.launch import Launch, Offload, StrategyName
from grpo_launch.system.gpu_catalog import GPU_MODELS
from grpo_launch.upstream.key import Key

_GPU_COUNTS = (1, 2, 4, 8)

_BASH = """\
_grpo_launch() {{
    local word=$2 previous=$3 words=
    [[ $previous == = ]] && previous=${{COMP_WORDS[COMP_CWORD - 2]}}
    case $previous in
{cases}
        *) if [[ $word == -* ]]; then words={flags}; elif ((COMP_CWORD == 1)); then words={subcommands}; fi ;;
    esac
    COMPREPLY=($(compgen -W "$words" -- "$word"))
    if [[ $words == {subcommands} ]]; then
        compopt -o filenames 2>/dev/null
        local file
        while IFS= read -r file; do COMPREPLY+=("$file"); done < <(compgen -f -- "$word")
    fi
}}
complete -o bashdefault -o default -F _grpo_launch grpo-launch
"""

_ZSH = """\
#compdef grpo-launch
_grpo_launch() {{
    local previous=$words[CURRENT-1]
    [[ $PREFIX == --*=* ]] && previous=${{PREFIX%%=*}} && compset -P 1 '*='
    case $previous in
{cases}
        *) if [[ $PREFIX == -* ]]; then compadd -- {flags}
           else ((CURRENT == 2)) && compadd -- {subcommands}; _files; fi ;;
    esac
}}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _grpo_launch "$@"; else compdef _grpo_launch grpo-launch; fi
"""


@dataclass(frozen=True)
class _Option:
    spelling: str
    help: str = ""
    values: tuple[str, ...] = ()  # none: a file, or nothing that can be listed
    is_switch: bool = False


def completion_script(shell: str, keys: Mapping[str, Key]) -> str:
    """`keys` are the recipe's, each of which is a flag too."""
    return {"bash": _bash, "zsh": _zsh, "fish": _fish}[shell](_options(keys))


def _options(keys: Mapping[str, Key]) -> list[_Option]:
    values: dict[str, Iterable[str]] = {
        "--gpus": [f"{count}x{gpu.name}" for count in _GPU_COUNTS for gpu in GPU_MODELS],
        "--ignore": [rule.code for rule in every_rule()],
        "--launch.strategy": get_args(StrategyName),
        "--launch.offload": get_args(Offload),
    }
    helps = {f"--launch.{name}": field.description for name, field in Launch.model_fields.items()}
    helps |= {f"--{name}": helps[f"--launch.{name}"] for name in ("config_file", "num_processes")}
    options = [
        _Option(flag, action.help or "", tuple(values.get(flag) or action.choices or ()), action.nargs == 0)
        for flag, action in own_flags().items()
        if flag.startswith("--")
    ]
    options += [_Option(flag, help or "", tuple(values.get(flag, ()))) for flag, help in helps.items()]
    return options + [_Option(f"--{name}", key.help, _values_of(key)) for name, key in sorted(keys.items())]


def _values_of(key: Key) -> tuple[str, ...]:
    return tuple(map(str, key.choices)) or (("true", "false") if set(key.types) - {"none"} == {"bool"} else ())


def _values_after(options: list[_Option]) -> dict[str, tuple[str, ...]]:
    """By a `case` pattern for the word before them."""
    flags_by_values: dict[tuple[str, ...], list[str]] = {SHELLS: ["completion"]}
    for option in filter(lambda option: option.values, options):
        flags_by_values.setdefault(option.values, []).append(option.spelling)
    return {"|".join(map(shlex.quote, flags)): values for values, flags in flags_by_values.items()}


def _bash(options: list[_Option]) -> str:
    cases = [f"        {before}) words={_word_list(values)} ;;" for before, values in _values_after(options).items()]
    flags = _word_list(option.spelling for option in options)
    return _BASH.format(cases="\n".join(cases), flags=flags, subcommands=_word_list(SUBCOMMANDS))


def _zsh(options: list[_Option]) -> str:
    cases = [
        f"        {before}) compadd -- {shlex.join(values)} ;;" for before, values in _values_after(options).items()
    ]
    flags = shlex.join(option.spelling for option in options)
    return _ZSH.format(cases="\n".join(cases), flags=flags, subcommands=shlex.join(SUBCOMMANDS))


def _fish(options: list[_Option]) -> str:
    lines = [
        f"-n __fish_use_subcommand -a {_fish_quoted(shlex.join(SUBCOMMANDS))}",
        f"-n '__fish_seen_subcommand_from completion' -x -a {_fish_quoted(shlex.join(SHELLS))}",
    ]
    for option in options:
        takes = f" -x -a {_fish_quoted(shlex.join(option.values))}" if option.values else " -r" * (not option.is_switch)
        lines.append(f"-l {option.spelling[2:]}{takes} -d {_fish_quoted(' '.join(option.help.split()))}")
    return "".join(f"complete -c grpo-launch {line}\n" for line in lines)


def _word_list(words: Iterable[str]) -> str:
    """Quoted twice, since `compgen -W` expands each word again."""
    return shlex.quote(shlex.join(words))


def _fish_quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
