"""Submits runs as a job or a job array."""

from dataclasses import dataclass
from pathlib import Path

from launcher.config.launch import Launch
from launcher.executors.slurm import batch_script, request, sbatch, waiting
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import Submitted
from launcher.shared.paths import RunFolder
from launcher.util.errors import UsageError
from launcher.util.tail import Tail
from launcher.util.terminal import say


@dataclass
class Batch:
    """The runs that one call of sbatch submits."""

    plans: list[Plan]
    options: request.Options
    body: str
    script: Path  # our copy


def batches(launch: Launch) -> list[Batch]:
    """One batch, unless the sweep is over resources: the elements of an array all get the same."""
    groups: dict[str, tuple[request.Options, list[Plan]]] = {}
    for plan in launch.plans:
        scale = float(read_run(plan.folder).remedies.get("more_memory", 1))
        options = request.resources(plan, scale) | {"signal": f"USR2@{batch_script.warning(plan)}"}
        groups.setdefault(repr((options, plan.slurm.srun)), (options, []))[1].append(plan)
    root = RunFolder(launch.root)
    found = []
    for index, (options, plans) in enumerate(groups.values()):
        ours: request.Options
        if launch.sweep:
            limit = f"%{plans[0].slurm.parallel}" if plans[0].slurm.parallel else ""
            ours = {"job-name": root.path.name, "array": f"0-{len(plans) - 1}{limit}"}
            ours["output"] = batch_script.log_pattern(root.slurm, "%A_%a.log")
        else:
            ours = {"job-name": plans[0].name, "output": batch_script.log_pattern(root.path, root.log.name)}
        script = root.slurm / f"job{index or ''}.sh"
        found.append(Batch(plans, ours | options, batch_script.script(plans, launch.sweep), script))
    return found


def describe(launch: Launch) -> str:
    return "\n".join(
        f"{sbatch.command(batch.options, batch.script)}\n\n{sbatch.text(batch.options, batch.body)}"
        for batch in batches(launch)
    )


def submit(launch: Launch) -> int:
    watches = [watch for batch in batches(launch) for watch in _submit(batch, launch.sweep)]
    return waiting.wait(watches, relay=not launch.sweep) if launch.wait else 0


def _submit(batch: Batch, array: bool) -> list[waiting.Watch]:
    try:
        # The script and the logs are the owner's alone: a trainer may print its tokens.
        for folder in (batch.script.parent, *(plan.folder.slurm for plan in batch.plans)):
            folder.mkdir(mode=0o700, exist_ok=True)
        for plan in batch.plans:
            plan.folder.log.touch(mode=0o600)
        batch.script.write_text(sbatch.text(batch.options, batch.body))
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or batch.script}: {error.strerror}.") from error
    logs = [Tail(plan.folder.log, plan.folder.log.stat().st_size) for plan in batch.plans]
    job_id = sbatch.submit(batch.options, batch.body)
    watches = []
    for index, plan in enumerate(batch.plans):
        element = f"{job_id}_{index}" if array else job_id
        Ledger(plan.folder).write(Submitted(element))
        watches.append(waiting.Watch(plan, element, logs[index]))
    say(f"Submitted job {job_id}" + (f", an array of {len(batch.plans)}." if array else "."))
    return watches
