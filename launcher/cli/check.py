"""`launch check`: try a script for a minute, and say what will protect it tonight."""

import argparse
import os
import shutil
import time

import msgspec

from launcher.check import session, stand_in, wording
from launcher.check.findings import EXIT_STATUS
from launcher.check.observations import Observations
from launcher.check.sandbox import Interrupted, Sandbox, scratch_folder
from launcher.command import banner
from launcher.config.compose import compose
from launcher.supervisor.scheduler import Scheduler
from launcher.supervisor.wakeup import Wakeup
from launcher.util.errors import UsageError
from launcher.util.terminal import say
from launcher.util.units import format_duration, parse_duration


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="launch check",
        usage="%(prog)s [OPTIONS] [KEY=VALUE ...] -- COMMAND",
        description="Run a few steps in a scratch folder, interrupt, restart, roll back, and say what will "
        "protect the script. It takes the keys and recipes of a launch.",
        epilog="Exit status: 0 protected, 1 the script fails, 2 nothing was run, 3 gaps, 4 inconclusive.",
        allow_abbrev=False,
    )
    parser.add_argument("--time", default="3m", metavar="DURATION", help="the time limit (default: 3m)")
    parser.add_argument("--network", action="store_true", help="let the script download, and upload too")
    parser.add_argument(
        "--unconfined", action="store_true", help="run even where the kernel cannot protect your files"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    return parser


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    options, words = _parser().parse_known_args(argv[:split])
    if (limit := parse_duration(options.time)) <= 0:
        raise UsageError("--time must be more than 0.")
    wakeup = Wakeup()
    wakeup.listen(*Scheduler.signals)
    with scratch_folder() as scratch:
        # Tonight's run folder may hold a run, and even a running one.
        words = [word for word in words if word.lstrip("+").partition("=")[0] != "run_dir"]
        run_dir = os.path.join(scratch, "run").replace("'", "\\'")
        if (launch := compose([*words, f"run_dir='{run_dir}'", *argv[split:]])) is None:
            return 0
        chosen = stand_in.choose(launch)
        if launch.dry_run:
            print("\n".join([*chosen.notes, *banner(chosen.plan)]))
            return 0
        say(f"checking {chosen.plan.name} in a scratch folder, for at most {format_duration(limit)}")
        deadline = time.monotonic() + limit
        try:
            sandbox = Sandbox[Observations](scratch, wakeup, deadline, options.network, options.unconfined)
            findings = session.check(chosen, sandbox)
        except Interrupted as interruption:
            say("the check was stopped")
            return 128 + interruption.number
    if options.json:
        print(msgspec.json.encode(findings).decode())
    else:
        print(f"\n{wording.text(findings, min(120, shutil.get_terminal_size((110, 0)).columns))}")
    return EXIT_STATUS[findings.verdict]
