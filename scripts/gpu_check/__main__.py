"""Tries the launcher on this machine's GPU, and prints a table. Without a GPU it rehearses on the CPU."""

import argparse
import shutil
import signal
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from gpu_check import machine
from gpu_check.checks import CHECKS
from gpu_check.runs import Failed, Runner

from launcher.util.errors import UsageError, nearest

ROW = "{:<17}{:<8}{:>7}  {}"
INDENT, WIDTH = len(ROW.format("", "", "", "")), 120


def main() -> int:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__, epilog=f"checks: {', '.join(CHECKS)}")
    parser.add_argument(
        "words",
        nargs="*",
        metavar="CHECK|KEY=VALUE",
        help="the checks to run (all), and keys for each launch",
    )
    parser.add_argument("--cpu", action="store_true", help="rehearse, even if there is a GPU")
    args = parser.parse_intermixed_args()
    names = list(dict.fromkeys(word for word in args.words if "=" not in word)) or list(CHECKS)
    for name in names:
        if name not in CHECKS:
            hint = nearest(name, CHECKS) or " --help lists them."
            raise UsageError(f"There is no check {name!r}.{hint}")

    start, found = time.monotonic(), machine.find(rehearse=args.cpu)
    print(f"{found}\n\n{ROW.format('check', 'result', 'seconds', 'observed')}", flush=True)
    root = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    runner, failed = Runner(found, root, [word for word in args.words if "=" in word]), []
    try:
        for name in names:
            if not _passes(name, runner):
                failed.append(name)
    finally:
        if not failed:
            shutil.rmtree(root, ignore_errors=True)
    place = f"on {found.gpu}" if found.gpu else "in a rehearsal on the CPU"
    print(
        f"\n{len(names) - len(failed)} of {len(names)} passed {place}, in {time.monotonic() - start:.0f} s."
    )
    if failed:
        print(f"Failed: {' '.join(failed)}")
    return int(bool(failed))


def _passes(name: str, runner: Runner) -> bool:
    """Run a check and print its row."""
    runner.folder, start = runner.root / name, time.monotonic()
    try:
        observed, has_passed = CHECKS[name].run(runner), True
    except Exception as error:  # the other checks still have something to say
        observed, has_passed = str(error) if isinstance(error, Failed) else repr(error), False
    lines = textwrap.wrap(observed, WIDTH - INDENT, break_long_words=False, break_on_hyphens=False)
    if not runner.machine.gpu:
        lines.append(f"Stand-in: {CHECKS[name].stand_in}.")
    if has_passed:
        shutil.rmtree(runner.folder, ignore_errors=True)
    else:
        lines.append(f"Kept: {runner.folder}")
    result, seconds = "passed" if has_passed else "FAILED", f"{time.monotonic() - start:.1f}"
    print(ROW.format(name, result, seconds, ("\n" + " " * INDENT).join(lines)), flush=True)
    return has_passed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UsageError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
