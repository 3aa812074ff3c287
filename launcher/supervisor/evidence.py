"""From what the nodes saw to the evidence that the verdict rests on. Pure."""

import math
from signal import Signals

from launcher.diagnosis.live import combine
from launcher.diagnosis.result import Diagnosis
from launcher.policy.verdict import Diverged, Earlier, Evidence, Signalled
from launcher.run.plan import Plan
from launcher.run.replay import Run
from launcher.supervisor import cross_rank
from launcher.supervisor.node.interface import Event, Outcome, of_kind

LAST_LOSSES = 10


def gather(plan: Plan, run: Run, outcomes: list[Outcome], losses: list[tuple[int, float]]) -> Evidence:
    events = sorted((event for outcome in outcomes for event in outcome.events), key=lambda e: e["time"])
    found = [outcome.diagnosis for outcome in outcomes if outcome.diagnosis]
    logs = combine(found) if found else Diagnosis("none")
    exited_0 = all(outcome.exit_code == 0 for outcome in outcomes)
    exits, last = of_kind(events, "exit"), [loss for _, loss in losses[-LAST_LOSSES:]]
    nonfinite = of_kind(events, "nonfinite")
    return Evidence(
        exited_0=exited_0,
        logs=logs,
        crashed_at_shutdown=not exited_0 and _crashed_at_shutdown(logs, events),
        swallowed=exited_0 and _swallowed(events),
        vanished=exited_0 and _vanished(events),
        signalled=_signalled(events),
        caught=_caught(logs, events) if exited_0 else None,
        passed_over=_passed_over(events),
        trained=bool(of_kind(events, "trains")),
        watched=_watched(events),
        origin=max((event["step"] for event in of_kind(events, "stage")[-1:]), default=0),
        step=max((outcome.step for outcome in outcomes if outcome.step is not None), default=None),
        position=next(((e["step"], e["total"]) for e in exits[-1:] if e.get("total")), None),
        ends_on_trial=any(event.get("trial") for event in exits[-1:]),
        nonfinite_rank=nonfinite[0]["rank"] if nonfinite else None,
        nonfinite_losses=len(last) == LAST_LOSSES and not any(map(math.isfinite, last)),
        models=len(_by_model(events, "model")),
        diverged=_diverged(events),
        differing_ranks=cross_rank.differing_ranks(events),
        world=cross_rank.world(plan, events),
        shared_file=cross_rank.shared_file(events),
        earlier=_earlier(run),
        remarks=[event["text"] for event in of_kind(events, "doubt")],
    )


def _processes(events: list[Event]) -> set[tuple[int, int]]:
    return {(event["rank"], event["pid"]) for event in events}


def _is_ending(event: Event) -> bool:
    return event["kind"] == "exit" or bool(event.get("fatal"))


def _watched(events: list[Event]) -> bool:
    """A watch that could read the weights at the first step may have lost sight of them by the end."""
    able = [event for event in of_kind(events, "abilities") if "nan_watch" in event["available"]]
    blind = [event for event in of_kind(events, "exit") if event.get("finite") is None]
    return bool(_processes(able) - _processes(blind))


def _signalled(events: list[Event]) -> Signalled | None:
    for event in events:
        if event.get("fatal"):  # torchrun now signals the others
            return None
        if event["kind"] == "signal" and event["number"] in (Signals.SIGTERM, Signals.SIGINT):
            return Signalled(Signals(event["number"]), event["rank"])
    return None


def _vanished(events: list[Event]) -> bool:
    """None of the latest ranks reached an end. A script ends its own workers, and Python its daemons."""
    starts, ended = of_kind(events, "start"), _processes(list(filter(_is_ending, events)))
    latest = list({event["rank"]: event for event in starts}.values())
    if any(event.get("worker") for event in latest):
        latest = [event for event in starts if event.get("worker")]
    return bool(latest) and ended.isdisjoint(_processes(latest)) and not any(e.get("daemon") for e in latest)


def _swallowed(events: list[Event]) -> bool:
    """The last to end failed, and was neither one worker of several nor a check ahead of the job."""
    endings = [event for event in events if _is_ending(event) or event["kind"] == "sequel"]
    trained = _processes(of_kind(events, "trains"))
    workers = _processes([event for event in of_kind(events, "start") if event.get("worker")])
    last = next((event for event in reversed(endings) if event["kind"] != "sequel"), None)
    if last is None or last["kind"] == "exit":
        return False
    if _processes([last]) <= workers:
        return workers <= _processes([event for event in endings if event.get("fatal")])
    return last is endings[-1] or _processes([last]) <= trained


def _passed_over(events: list[Event]) -> str | None:
    """A pool's workers run trials. A shell's own retry loop goes on to save the same files again."""
    workers = _processes([event for event in of_kind(events, "start") if event.get("worker")])
    trainers, saves = _processes(of_kind(events, "trains")) - workers, of_kind(events, "lone_save")
    for event in of_kind(events, "exception"):
        if event["fatal"] and _processes([event]) <= trainers:
            before = {save["path"] for save in saves if save["time"] < event["time"]}
            if before.isdisjoint(save["path"] for save in saves if save["time"] > event["time"]):
                first_line = event["message"].strip().partition("\n")[0][:200]
                return f"{event['type']}: {first_line}"
    return None


def _caught(logs: Diagnosis, events: list[Event]) -> str | None:
    """Where no process has seen one, an error in the log is that of a program which the script ran."""
    for event in of_kind(events, "caught")[-1:]:
        if not any(later["time"] > event["time"] for later in of_kind(events, "start")):
            return str(event["error"])
    return logs.summary if logs.cls != "none" and not of_kind(events, "start") else None


def _crashed_at_shutdown(logs: Diagnosis, events: list[Event]) -> bool:
    """gloo and NCCL can abort while the interpreter shuts down, when every rank's work is done."""
    started, ended = (_processes(of_kind(events, kind)) for kind in ("start", "exit"))
    world = max((event.get("world") or 1 for event in of_kind(events, "start")), default=1)
    complete = len(started) >= world and started <= ended and not any(e.get("fatal") for e in events)
    return complete and logs.cls == "native_crash" and logs.rank is not None


def _by_model(events: list[Event], *kinds: str) -> dict[tuple[int, int, int], Event]:
    """The latest word on each. Every rank has its own."""
    return {(event["rank"], event["pid"], event["number"]): event for event in of_kind(events, *kinds)}


def _diverged(events: list[Event]) -> list[Diverged]:
    latest = list(_by_model(events, "diverged", "recovered").values())
    return [Diverged(e["step"], e["trial"], e["range_test"], e["saved"]) for e in of_kind(latest, "diverged")]


def _earlier(run: Run) -> Earlier | None:
    for attempt in reversed(run.experiment):
        if attempt.finished and attempt.finished.step:
            failure = attempt.diagnosis
            return Earlier(attempt.number, failure.cls, attempt.finished.step) if failure else None
    return None
