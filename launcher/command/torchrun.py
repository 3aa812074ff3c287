"""Parses the user's command: whether it uses srun or torchrun, and which of their options to pass on."""

import os
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from launcher.command import srun
from launcher.util.errors import UsageError

RUN, LEGACY = "torch.distributed.run", "torch.distributed.launch"
PYTHON = re.compile(r"python[\d.]*")
_SHORT = {"-m": "module", "-r": "redirects", "-t": "tee"}
_FLAGS = {"standalone", "module", "no_python", "run_path", "use_env", "virtual_local_rank"}
# The launcher sets these itself, so the user's values are dropped.
_TAKEN_OVER = {
    *("standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "node_rank", "master_addr", "master_port"),
    *("max_restarts", "monitor_interval"),
}
_OPTIONS = {
    *_FLAGS,
    *_TAKEN_OVER,
    *("nnodes", "nproc_per_node", "rdzv_conf", "start_method", "event_log_handler", "role", "log_dir"),
    *("redirects", "tee", "local_ranks_filter", "duplicate_stdout_filters", "duplicate_stderr_filters"),
    *("local_addr", "logs_specs", "numa_binding", "signals_to_handle", "shutdown_timeout"),
    *("log_line_prefix_template", "exit_barrier_timeout"),
}


@dataclass
class Command:
    """The user's command, split into the parts of srun, torchrun and the trainer."""

    words: list[str]  # the trainer's
    options: list[str] | None = None  # None: once per node, without torchrun
    module: str = RUN
    program: str | None = None  # the `torchrun` or `python` that was named
    shape: dict[str, str] = field(default_factory=dict)  # `nodes` and `nproc`, where the command gives them
    env: dict[str, str] = field(default_factory=dict)  # leading NAME=VALUE words
    srun: list[str] | None = None  # its options, if the command begins with it


def parse(words: list[str]) -> Command:
    env = {}
    while words and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
        env[assignment[1]], words = assignment[2], words[1:]
    if not words or not words[0]:
        raise UsageError("There is nothing to run. Give a command after `--`, or +recipe=NAME; see --help.")
    program = Path(words[0]).name
    if program == "srun":
        return _under_srun(words[1:], env)
    if program == "torchrun":
        return _options(Command(words[1:], [], RUN, words[0], env=env))
    if PYTHON.fullmatch(program):
        rest = _python_arguments(words)
        if rest[:2] in (["-m", RUN], ["-m", LEGACY]):
            return _options(Command(rest[2:], [], rest[1], words[0], env=env))
        return Command(words, program=words[0], env=env)
    return Command(words, [] if program.endswith(".py") else None, env=env)


def _under_srun(words: list[str], env: dict[str, str]) -> Command:
    options, words = srun.split(words)
    if words[0].endswith(".py"):  # srun runs it as it is, and not under torchrun
        command = Command(words) if "/" in words[0] else Command(["python", *words], program="python")
    else:
        command = parse(words)
    if command.srun is not None:
        raise UsageError("The command has srun twice.")
    command.srun, command.env = options, env | command.env
    command.shape = srun.shape(options, has_tasks=command.options is None) | command.shape
    return command


def _python_arguments(words: list[str]) -> list[str]:
    """What follows `python` or `python -u`."""
    return words[2:] if words[1:2] == ["-u"] else words[1:]


def _options(command: Command) -> Command:
    words, given = list(command.words), {}
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, value = _option(word)
        if value is None and name not in _FLAGS:
            if not words:
                raise UsageError(f"torchrun's {word} needs a value.")
            value = words.pop(0)
        given[name] = value
    if not words:
        raise UsageError("The torchrun command names no script.")
    if "use_env" in given:  # with it, torch.distributed.launch behaves as torch.distributed.run
        del given["use_env"]
        command.module = RUN
    if "standalone" in given:
        given.setdefault("nnodes", "1")
    variables = os.environ | command.env  # torchrun's defaults, which Kubeflow's operator sets
    for key, name in (("nodes", "nnodes"), ("nproc", "nproc_per_node")):
        if value := given.pop(name, None) or variables.get(f"PET_{name.upper()}"):
            command.shape[key] = value.rpartition(":")[2]  # the maximum of an elastic MIN:MAX
    command.words = words
    # Every version of torchrun reads the spelling with underscores.
    command.options = [
        f"--{name}" if value is None else f"--{name}={value}"
        for name, value in given.items()
        if name not in _TAKEN_OVER
    ]
    return command


def _option(word: str) -> tuple[str, str | None]:
    if word[:2] in _SHORT:
        return _SHORT[word[:2]], word[2:].removeprefix("=") or None
    spelt, equals, value = word.partition("=")
    name = spelt.removeprefix("--").replace("-", "_")
    matches = [name] if name in _OPTIONS else [option for option in _OPTIONS if option.startswith(name)]
    if len(matches) == 1:  # argparse accepts any unambiguous prefix, and `--nproc` is common
        return matches[0], value if equals else None
    if close := get_close_matches(name, _OPTIONS, n=1, cutoff=0.8):
        raise UsageError(f"torchrun has no option {spelt}. Did you mean --{close[0].replace('_', '-')}?")
    if not equals or not spelt.startswith("--"):
        raise UsageError(f"torchrun has no option {spelt}. If yours has, write it as --name=VALUE.")
    return spelt.removeprefix("--"), value  # presumably an option of a newer torchrun


def from_python(words: list[str]) -> tuple[list[str], list[str]] | None:
    """Convert `python x.py …` or `python -m x …` to torchrun's options and arguments. Otherwise None."""
    if not PYTHON.fullmatch(Path(words[0]).name):
        return None
    rest = _python_arguments(words)
    if rest[:1] == ["-m"] and rest[1:]:
        return ["--module"], rest[1:]
    return ([], rest) if rest and not rest[0].startswith("-") else None
