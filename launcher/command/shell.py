"""Wraps a trainer's command in the plan's `setup` lines and `prefix`, and puts the probe on its path."""

import os
import shlex
import shutil
from collections.abc import Mapping

from launcher.command.invocation import Invocation
from launcher.command.placeholders import fill
from launcher.command.probe_copy import package
from launcher.run import submitted_jobs
from launcher.run.plan import Plan

_SETUP = 'eval {line} || {{ s=$?; echo "launch: setup line {n} failed with status $s" >&2; exit $s; }}'
_FOLLOW_PYTHON = 'found=$(command -v python) && [ "$found" != {before} ] && program=$found'


def wrap_in_shell(
    plan: Plan, invocation: Invocation, environ: Mapping[str, str] = os.environ
) -> tuple[list[str], dict[str, str]]:
    """The arguments and the full environment for Popen, with the plan's setup lines and prefix applied."""
    env = dict(invocation.env)
    path = _search_path(str(package(plan) / "probe" / "boot"), env.pop("PYTHONPATH", None))
    noting = submitted_jobs.path_entry(plan.folder)
    if not plan.setup and not plan.prefix:
        inherited = {name: value for name, value in environ.items() if name not in invocation.unset}
        env["PYTHONPATH"] = _search_path(path, inherited.get("PYTHONPATH"))
        if noting:
            env["PATH"] = _search_path(str(noting), env.get("PATH", inherited.get("PATH")))
        return invocation.argv, inherited | env
    # Setup lines and containers may reset the environment, so ours is set by a shell that runs after them.
    lines = [f"unset {' '.join(invocation.unset)}"] if invocation.unset else []
    lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    lines.append(f"export PYTHONPATH={shlex.quote(path)}" + '"${PYTHONPATH:+:$PYTHONPATH}"')
    if noting:
        lines.append(f"command -v sbatch >/dev/null && PATH={shlex.quote(str(noting))}:$PATH")
    program, *words = invocation.argv
    lines.append(f"program={shlex.quote(program)}")
    if plan.follow_python and program == plan.python:
        lines.append(_FOLLOW_PYTHON.format(before=shlex.quote(shutil.which("python") or "")))
    lines.append('exec "$program" "$@"')
    prefix = [fill(word, plan.placeholders) for word in plan.prefix]
    argv = [*prefix, "sh", "-c", "\n".join(lines), "launch", *words]
    if plan.setup:
        # The command is quoted into the script, since `source activate` would read "$@" as its arguments.
        script = [_SETUP.format(line=shlex.quote(line), n=n) for n, line in enumerate(plan.setup, 1)]
        argv = ["bash", "-c", "\n".join([*script, f"exec {shlex.join(argv)}"])]
    return argv, dict(environ)


def is_in_setup(argv: list[str]) -> bool:
    """Whether a process is the shell that runs the `setup` lines. It becomes the trainer after the last."""
    return argv[:2] == ["bash", "-c"] and "launch: setup line 1 failed" in "".join(argv[2:3])


def _search_path(*folders: str | None) -> str:
    return os.pathsep.join(filter(None, folders))
