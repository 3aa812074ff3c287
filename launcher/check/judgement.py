"""The verdict on a rehearsal: whether the script is protected, has gaps or fails, or we cannot tell. Pure."""

import re
from dataclasses import replace

from launcher.check import protections, remedy_outlook
from launcher.check.findings import Findings
from launcher.check.observations import Observations
from launcher.check.stand_in import StandIn
from launcher.diagnosis.result import Diagnosis
from launcher.policy import remedies
from launcher.run.records import Noted
from launcher.shared import events

MORE_TIME = "Give it longer, as with --time 10m."
_REFUSED_WRITE = re.compile(
    "Read-only file system|Value too large for defined data type|Invalid cross-device link|readonly database"
)
_NO_NETWORK = re.compile(
    r"Network is unreachable|name resolution|Name or service not known|Connection refused|ConnectionError|"
    r"ConnectError|URLError|OfflineMode|offline mode|LocalEntryNotFound|couldn't connect|Could not resolve",
    re.IGNORECASE,
)
_NO_GPU = re.compile("CUDA|NVIDIA|NCCL|GPU", re.IGNORECASE)
_NO_SLURM = re.compile(r"SLURM_|\b(srun|sbatch|scontrol)\b")


def judge(seen: Observations, stand_in: StandIn) -> Findings:
    findings = Findings("inconclusive", "", seen.confinement, warnings=_warnings(seen), notes=stand_in.notes)
    if seen.steps:
        findings.protections = protections.judge(seen, stand_in.plan)
        findings.remedies = remedy_outlook.judge(seen, stand_in)
    if failure := _failure(seen):
        return _failed(findings, failure, seen, stand_in)
    if not seen.steps:
        return _without_steps(replace(findings, output=seen.output), seen)
    essential = [each for each in findings.protections if each.name in protections.ESSENTIAL]
    if gaps := [each.name for each in essential if each.state in ("gap", "forbidden")]:
        return replace(
            findings, verdict="gaps", headline=f"It trains, but lacks protection: {', '.join(gaps)}."
        )
    unseen = [each.name for each in essential if each.state != "works"]
    if unseen == ["rollback"] and essential[-1].state == "ready" or not unseen:
        headline = "It trains, resumes after an interruption, and is rolled back after a NaN."
        return replace(findings, verdict="protected", headline=headline)
    why, advice = "", ""
    if seen.is_out_of_time:
        why, advice = ", but the time ran out", MORE_TIME
    elif seen.has_finished:
        why, advice = f", but ends after {seen.steps:,} steps", "Check it with more steps."
    return replace(findings, headline=f"It trains{why}. Not seen: {', '.join(unseen)}.", advice=advice)


def _failure(seen: Observations) -> Diagnosis | None:
    """The failure that ended the run, unless it is one that the check brought about."""
    run = seen.run
    if (
        run.state == "failed"
        and run.ended
        and not (run.last and run.last.decision and run.last.decision.action == "stop")
    ):
        return Diagnosis("unknown", run.ended.reason)
    if run.state != "failed" and not (seen.is_out_of_time and not seen.steps):
        return None
    failed = [each for each in run.attempts if each.diagnosis and each.diagnosis.cls != "cancelled"]
    return (
        failed[-1].diagnosis
        if failed and failed[-1].number not in (seen.interrupted, seen.poisoned)
        else None
    )


def _failed(findings: Findings, failure: Diagnosis, seen: Observations, stand_in: StandIn) -> Findings:
    findings = replace(findings, diagnosis=failure, output=seen.output if failure.cls == "unknown" else [])
    if suspicion := _own_fault(failure, findings.output, seen, stand_in):
        cause, advice = suspicion
        return replace(findings, headline=f"It failed, perhaps only because {cause}.", advice=advice)
    when = "before its first step" if not seen.steps else f"after {seen.steps:,} steps"
    when = "when it is restarted" if seen.interrupted else when
    advice = "" if failure.cls == "unknown" else failure.advice  # which is to try again, as the check has
    return replace(findings, verdict="fails", headline=f"It fails {when}.", advice=advice)


def _own_fault(
    failure: Diagnosis, output: list[str], seen: Observations, stand_in: StandIn
) -> tuple[str, str] | None:
    """What the check itself may have done to cause the failure, and what to do about that."""
    tracebacks = (each.traceback for each in seen.every(events.ExceptionRaised)[-1:])
    errors = [line for text in tracebacks for line in text.splitlines() if not line.startswith(" ")]
    text = "\n".join([failure.summary, *errors, *output])
    confinement = seen.confinement
    if _REFUSED_WRITE.search(text) or (confinement.method == "landlock" and "Permission denied" in text):
        advice = (
            "If it writes to a folder of its own choosing, name that folder in the command, and check again."
        )
        return "the check refused a write that it could not redirect", advice
    if confinement.network != "open" and _NO_NETWORK.search(text):
        return "the check has no network", "--network lets it download, and upload too."
    if failure.cls == "disk_full":
        return "the scratch folder is full", "Set TMPDIR to a folder with more room."
    if stand_in.lacks_gpus and _NO_GPU.search(text):
        return "there is no GPU here", "Run the check on a node, as with `srun --gpus=1 launch check …`."
    if _NO_SLURM.search(text):
        return "the check runs outside SLURM", ""
    if stand_in.is_smaller and failure.cls in ("cuda_oom", "host_oom", "rendezvous", "hang"):
        return "this machine is not tonight's", "Check it with the options for one node."
    return None


def _without_steps(findings: Findings, seen: Observations) -> Findings:
    if seen.is_out_of_time:
        advice = f"{MORE_TIME} Steps are seen only through a torch.optim.Optimizer."
        return replace(findings, headline="No step was seen before the time ran out.", advice=advice)
    if seen.every(events.RankStarted) and not seen.every(events.Trains):
        headline = "It ended without a step."
        advice = "If its output folder holds a finished run, it has nothing to do tonight either."
        return replace(findings, headline=headline, advice=advice)
    headline = "It ended, and the launcher saw no step. It would be restarted after a failure, and no more."
    advice = "Steps are seen only through a torch.optim.Optimizer, and not under `python -I`, -E or -S."
    return replace(findings, verdict="gaps", headline=headline, advice=advice)


def _warnings(seen: Observations) -> list[str]:
    """What a real run would meet too: earlier checkpoints, and failures that the check did not cause."""
    found = []
    for path in seen.inherited[-1:]:
        found.append(f"It resumes from {path}, which is there already. The steps here count from that.")
    for attempt in seen.run.attempts:
        is_ours = (
            attempt.number in (seen.interrupted, seen.poisoned) or attempt.guessed_wrong or attempt.is_refused
        )
        if attempt.diagnosis and attempt.decision and attempt.decision.action != "stop" and not is_ours:
            cure = " and ".join(remedies.spell(attempt.decision.remedies)) or "no remedy"
            lead = f"Attempt {attempt.number} failed by itself, and was tried again with {cure}"
            found.append(f"{lead}: {attempt.diagnosis.summary}")
    found += [each.text for each in seen.run.records if isinstance(each, Noted) and each.doubt]
    found += [each.text for each in seen.every(events.ProbeWarning)]
    found += [
        each.text for each in seen.run.records if isinstance(each, Noted) and "launcher failed" in each.text
    ]
    return list(dict.fromkeys(found))
