"""Submits runs as a job or a job array."""

from dataclasses import dataclass
from pathlib import Path

from launcher.config.launch import Launch
from launcher.executors.slurm import arrays, batch_script, request, sbatch, time_limit, waiting
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import Submitted
from launcher.shared.paths import RunFolder
from launcher.slurm import site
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
    after: int | None = None  # the index of the batch that must end first

    def wait_for(self, job_ids: list[str]) -> None:
        """Make the job depend on the one that it follows, given the ids of the earlier batches."""
        theirs = str(self.options.get("dependency", ""))
        if self.after is not None and "?" not in theirs:  # SLURM cannot mix "any of" with "all of"
            self.options["dependency"] = ",".join(filter(None, [theirs, f"afterany:{job_ids[self.after]}"]))


def batches(launch: Launch) -> list[Batch]:
    """One batch, unless the sweep is over resources, or is larger than the site's arrays may be."""
    groups: dict[str, tuple[request.Options, list[Plan]]] = {}
    for plan in launch.plans:
        scale = float(read_run(plan.folder).remedies.get("more_memory", 1))
        warning = f"{time_limit.warning_signal(plan)}@{batch_script.warning(plan)}"
        options = request.resources(plan, scale) | {"signal": warning}
        groups.setdefault(repr((options, request.srun(plan))), (options, []))[1].append(plan)
    largest = site.largest_array() if launch.sweep else 0
    parts = [
        (options, list(part)) for options, plans in groups.values() for part in arrays.split(plans, largest)
    ]
    turns = arrays.turns([len(plans) for _, plans in parts], launch.plans[0].slurm.parallel)
    root = RunFolder(launch.root)
    found = []
    for index, ((options, plans), turn) in enumerate(zip(parts, turns, strict=True)):
        ours: request.Options
        if largest != 0:
            limit = f"%{turn.limit}" if turn.limit else ""
            ours = {"job-name": root.path.name, "array": f"0-{len(plans) - 1}{limit}"}
            ours["output"] = batch_script.log_pattern(root.slurm, "%A_%a.log")
        else:
            folder = plans[0].folder
            ours = {
                "job-name": plans[0].name,
                "output": batch_script.log_pattern(folder.path, folder.log.name),
            }
        script = root.slurm / f"job{index or ''}.sh"
        body = batch_script.script(plans, "array" in ours)
        found.append(Batch(plans, ours | options, body, script, turn.after))
    return found


def describe(launch: Launch) -> str:
    texts: list[str] = []
    names: list[str] = []
    for batch in batches(launch):
        batch.wait_for(names)
        names.append(f"ID_OF_{batch.script.name}")
        texts += [sbatch.command(batch.options, batch.script), "", sbatch.text(batch.options, batch.body)]
    return "\n".join(texts)


def submit(launch: Launch) -> int:
    watches: list[waiting.Watch] = []
    job_ids: list[str] = []
    for batch in batches(launch):
        batch.wait_for(job_ids)
        try:
            watches += _submit(batch)
        except UsageError as error:
            if not watches:
                raise
            raise UsageError(
                f"{error}\n{len(watches)} of the {len(launch.plans)} runs are submitted, and go on. "
                f"`launch resume {launch.root}` submits the others."
            ) from error
        job_ids.append(watches[-1].job_id.partition("_")[0])
    if not launch.wait:
        return 0
    code = waiting.wait(watches, relay=not launch.sweep)
    if launch.sweep:
        from launcher.executors.sweep_summary import summarise

        summarise(launch)
    return code


def _submit(batch: Batch) -> list[waiting.Watch]:
    array = "array" in batch.options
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
