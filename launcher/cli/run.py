"""`launch` with no verb: compose the plans, create the run folders, and hand the runs to an executor."""

import dataclasses
import signal
from pathlib import Path

from launcher import command
from launcher.cli import requeued_script
from launcher.command import banner
from launcher.config import preflight
from launcher.config.launch import Launch
from launcher.executors import local
from launcher.policy import remedies
from launcher.report.lost_runs import announce
from launcher.run import provenance
from launcher.run.ledger import Ledger, read_run
from launcher.run.lock import locked
from launcher.run.plan import Plan, load_plan
from launcher.run.recent import remember
from launcher.run.records import Ended, Opened
from launcher.run.redaction import Redactor
from launcher.run.status_check import status_of
from launcher.util.errors import UsageError
from launcher.util.terminal import say


def main(argv: list[str]) -> int:
    from launcher.config.compose import compose

    launch = compose(argv)
    return 0 if launch is None else execute(launch)


def execute(launch: Launch) -> int:
    preflight.check(launch)
    for note in launch.notes:
        say(note)
    if launch.dry_run:
        print(_dry_run_text(launch))
        return 0

    wanted = [plan for plan in launch.plans if not requeued_script.was_stopped(plan)]
    plans = [plan for plan in wanted if _has_work_left(plan, launch)]
    if not plans:
        return 0 if len(wanted) == len(launch.plans) else 128 + signal.SIGTERM
    launch = dataclasses.replace(launch, plans=[_open(plan, launch) for plan in plans])
    remember(launch.root)
    if launch.plans[0].executor == "local":
        return local.start(launch)

    from launcher.executors.slurm import submission

    try:
        return submission.submit(launch)
    except UsageError as error:
        for plan in launch.plans:
            ledger = Ledger(plan.folder)
            if ledger.run.job_id is None:
                ledger.write(Ended("failed", Redactor(plan).text(str(error)), exit_code=2))
        raise


def _dry_run_text(launch: Launch) -> str:
    lines = [line for plan in launch.plans for line in banner(plan)]
    if launch.plans[0].executor == "slurm":
        from launcher.executors.slurm import submission

        lines += ["", submission.describe(launch)]
    return "\n".join(lines)


def _has_work_left(plan: Plan, launch: Launch) -> bool:
    """False if the folder holds the same experiment, finished. Raises if its run is still active."""
    run = read_run(plan.folder)
    if run.opened is None:
        return True
    # After a requeue, the user's batch script runs `launch` again. The job that looks active is then ours.
    state = (
        "lost" if requeued_script.is_own_job(run.job_id) else announce([status_of(plan.folder, run)])[0].state
    )
    if state == "running" or (state == "pending" and run.job_id):
        raise UsageError(
            f"{plan.run_dir} is {state} already. `launch stop` ends it; another run_dir starts a new run."
        )
    if run.state != "succeeded" or launch.rewind is not None:
        return True
    before = load_plan(plan.run_dir)
    if (_experiment(before), before.apply) != (_experiment(plan), plan.apply):
        return True
    say(f"{plan.run_dir} has finished already. Another run_dir runs it again.")
    return False


def _experiment(plan: Plan) -> list[object]:
    """The settings that identify an experiment, as typed, since a snapshot rewrites the plan's paths."""
    typed = plan.source.settings
    command = plan.source.command, typed.get("recipe", {}).get("command")
    return [command, *(typed.get(key) for key in ("vars", "env", "nodes", "nproc"))]


def _is_other_experiment(plan: Plan) -> bool:
    return plan.folder.plan.exists() and _experiment(load_plan(plan.run_dir)) != _experiment(plan)


def _open(plan: Plan, launch: Launch) -> Plan:
    """Save the plan in the run's folder, and record the launch, which resets the budget of attempts."""
    try:
        Path(plan.run_dir).mkdir(parents=True, exist_ok=True)
        with locked(plan.folder):
            ledger = Ledger(plan.folder)
            if requeued_script.is_requeued(ledger.run) and requeued_script.is_same_job(plan):
                return requeued_script.continued(plan, ledger.run)  # with the budget that it has left
            plan = requeued_script.without_endless_requeues(plan)
            fresh = not launch.resumes and bool(ledger.run.attempts) and _is_other_experiment(plan)
            if plan.snapshot:
                plan = provenance.snapshot(plan)
            plan.save()
            command.copy_probe(plan)
            plan.folder.attempts.mkdir(mode=0o700, exist_ok=True)  # what a trainer prints may hold tokens
            plan.folder.stop.unlink(missing_ok=True)
            redactor = Redactor(plan)
            ledger.write(
                Opened(
                    name=plan.name,
                    arguments=redactor.arguments(plan.arguments),
                    remedies=remedies.parse(plan.apply),
                    swept=redactor.data(plan.swept),
                    provenance=provenance.collect(plan),
                    forbidden=plan.policy.forbidden(),
                    fresh=fresh,
                    rewind=launch.rewind,
                )
            )
            if not ledger.flush():
                raise UsageError(f"Cannot write to {plan.folder.ledger}. Is its disk full?")
    except OSError as error:
        raise UsageError(
            f"Cannot write to {plan.run_dir}: {error.strerror}. Choose another run_dir."
        ) from error
    return plan
