"""Parses an `srun` at the start of the user's command. Its options are for SLURM to judge, not for us."""

from collections.abc import Iterable
from dataclasses import replace

from launcher.slurm.job_settings import Slurm
from launcher.util.errors import UsageError

# fmt: off
_SHORT = {
    "A": "account", "B": "extra-node-info", "C": "constraint", "D": "chdir", "E": "preserve-env",
    "F": "nodefile", "G": "gpus", "H": "hold", "I": "immediate", "J": "job-name", "K": "kill-on-bad-exit",
    "L": "licenses", "M": "clusters", "N": "nodes", "O": "overcommit", "Q": "quiet", "S": "core-spec",
    "T": "threads", "V": "version", "W": "wait", "X": "disable-status", "Z": "no-allocate", "b": "begin",
    "c": "cpus-per-task", "d": "dependency", "e": "error", "h": "help", "i": "input", "k": "no-kill",
    "l": "label", "m": "distribution", "n": "ntasks", "o": "output", "p": "partition", "q": "qos",
    "r": "relative", "s": "oversubscribe", "t": "time", "u": "unbuffered", "v": "verbose", "w": "nodelist",
    "x": "exclude",
}
# The options of srun 26.05 and of pyxis whose value is never the next word, besides those named `no-…`.
_FLAGS = {
    "async", "consolidate-segments", "container-entrypoint", "container-entrypoint-log",
    "container-mount-home", "container-readonly", "container-remap-root", "container-writable", "contiguous",
    "disable-status", "exact", "help", "hold", "label", "multi-prog", "overcommit", "oversubscribe",
    "preserve-env", "quiet", "quit-on-interrupt", "reboot", "spread-job", "spread-segments", "stepmgr",
    "test-only", "unbuffered", "usage", "use-min-nodes", "verbose", "version", "wait-for-children", "whole",
}
_OPTIONAL_VALUE = {
    "bcast", "compress", "exclusive", "external-launcher", "immediate", "kill-on-bad-exit", "nice", "no-kill",
    "oom-kill-step", "overlap", "propagate", "pty", "resv-ports", "send-libs", "x11",
}
TASK_COUNTS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu")
# These describe the job, where srun has to make one.
_JOB_OPTIONS = {
    *TASK_COUNTS, "account", "begin", "comment", "constraint", "cpus-per-gpu", "cpus-per-task", "deadline",
    "dependency", "exclude", "exclusive", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres",
    "hint", "job-name", "licenses", "mail-type", "mail-user", "mem", "mem-per-cpu", "mem-per-gpu", "mincpus",
    "nice", "nodefile", "nodelist", "nodes", "overcommit", "oversubscribe", "partition", "prefer", "qos",
    "reservation", "switches", "threads-per-core", "time", "time-min", "tmp", "tres-per-task", "wckey",
}
# fmt: on
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "ntasks-per-tres": "ntasks-per-gpu"}
# The launcher labels the output and ends the tasks itself.
_TAKEN_OVER = {"kill-on-bad-exit", "label", "pty", "wait"}
_REFUSED = {
    **dict.fromkeys(
        ("async", "help", "no-allocate", "test-only", "usage", "version"), "it starts no job step"
    ),
    **dict.fromkeys(("het-group", "multi-prog", "pack-group"), "all tasks must run the same command"),
    "bcast": "the nodes must see the command where it is",
    "clusters": "the launcher asks only this cluster about its jobs",
    "input": "the tasks have no standard input",
}


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Split what follows `srun` into its options, each as `--name` or `--name=VALUE`, and its command."""
    words, options = list(words), []
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, value = _long(word) if word.startswith("--") else _short(word, words)
        if value is None and not _is_flag(name):
            if not words:
                raise UsageError(f"srun's {word} needs a value.")
            value = words.pop(0)
        if name in _REFUSED:
            raise UsageError(f"The launcher cannot supervise `srun --{name}`: {_REFUSED[name]}.")
        if name not in _TAKEN_OVER:
            options.append(f"--{name}" if value is None else f"--{name}={value}")
    if not words:
        raise UsageError("The srun line names no command.")
    if ":" in words:
        raise UsageError(
            "The launcher cannot supervise a heterogeneous job, which `:` in an srun line asks for."
        )
    return options, words


def _is_flag(name: str) -> bool:
    return name in _FLAGS or name in _OPTIONAL_VALUE or name.startswith("no-")


def _long(word: str) -> tuple[str, str | None]:
    name, equals, value = word[2:].partition("=")
    return _SYNONYMS.get(name, name), value if equals else None


def _short(word: str, rest: list[str]) -> tuple[str, str | None]:
    """The first option of a word such as `-N2` or `-ul`. Further ones go back to the head of `rest`."""
    name, tail = _SHORT.get(word[1:2]), word[2:]
    if name is None:
        raise UsageError(f"srun has no option {word[:2]}.")
    if tail and _is_flag(name) and name not in _OPTIONAL_VALUE:
        rest.insert(0, f"-{tail}")
        return name, None
    return name, tail or None


def by_name(options: Iterable[str]) -> dict[str, str]:
    """The value of each option, empty for a flag. The last mention wins, as in srun."""
    return {name: value or "" for name, value in map(_long, options)}


def job_options(options: Iterable[str]) -> dict[str, str | bool]:
    """The options that sbatch needs, for a job in which this srun can run. True is a bare flag."""
    return {name: value or True for name, value in by_name(options).items() if name in _JOB_OPTIONS}


def with_job_options(slurm: Slurm, options: Iterable[str] | None) -> Slurm:
    """The `slurm.*` keys, with what the user's srun asks of the job among their `options`."""
    return replace(slurm, options=slurm.sbatch_options | job_options(options or ()))


def shape(options: Iterable[str], has_tasks: bool) -> dict[str, str]:
    """The keys `nodes` and `nproc`, as far as the options state them. Under torchrun a task is no rank."""
    given = by_name(options)
    stated = {"nodes": given.get("nodes", "").partition("-")[0]}  # the least of MIN-MAX
    if has_tasks:
        stated["nproc"] = given.get("ntasks-per-node", "")
    return {key: value for key, value in stated.items() if value}


def without(options: Iterable[str], names: Iterable[str]) -> list[str]:
    unwanted = set(names)
    return [option for option in options if _long(option)[0] not in unwanted]


def wants_exact_share(options: Iterable[str]) -> bool:
    """Whether the step is to have only what it asks for, and that to itself."""
    return not by_name(options).keys().isdisjoint({"exact", "exclusive"})


def starts_container(options: Iterable[str]) -> bool:
    """Whether pyxis or SLURM itself puts the tasks in a container."""
    return not by_name(options).keys().isdisjoint({"container", "container-image", "container-name"})
