"""What the ranks' events show of how they worked together. Pure."""

from collections import defaultdict
from itertools import pairwise

from launcher.policy.verdict import SharedFile
from launcher.run.plan import Plan
from launcher.supervisor.node.interface import Event, of_kind


def differing_ranks(events: list[Event]) -> tuple[int, int] | None:
    """Two replicas whose weights had come apart, and were not brought together again at the end."""
    samples: dict[tuple[object, ...], dict[int | None, dict[int, Event]]] = defaultdict(dict)
    for event in of_kind(events, "replica"):
        model = event["segment"], event["group"], event["shapes"]
        samples[model].setdefault(event["step"], {})[event["rank"]] = event
    for by_step in samples.values():
        final = by_step.pop(None, {})
        shared = [ranks for ranks in by_step.values() if len(ranks) > 1]
        at_end, on_the_way = _apart(final), _apart(shared[-1]) if shared else None
        if at_end and all(event["untouched"] for event in final.values()):
            return at_end
        if on_the_way and (at_end or len(final) < 2):
            return on_the_way
    return None


def _apart(by_rank: dict[int, Event]) -> tuple[int, int] | None:
    """Under DDP all must agree. Without it, ranks may have parts of their own beside those they share."""
    for (first, one), (second, other) in pairwise(sorted(by_rank.items())):
        differences = [a != b for a, b in zip(one["weights"], other["weights"], strict=False)]
        if all(differences) if one["group"] is None else any(differences):
            return first, second
    return None


def shared_file(events: list[Event]) -> SharedFile | None:
    """One that processes outside any process group write while they run side by side."""
    starts = {_process(event): event for event in of_kind(events, "start")}
    saves: dict[str, dict[tuple[int, int], list[Event]]] = defaultdict(lambda: defaultdict(list))
    for event in of_kind(events, "lone_save"):
        if _process(event) in starts:
            saves[event["path"]][_process(event)].append(event)
    found = None
    for path, writers in saves.items():
        for one, other in pairwise(sorted(writers, key=lambda process: starts[process]["time"])):
            if one[0] != other[0] or starts[other]["time"] < writers[one][-1]["time"]:
                # A pool's workers may take turns at a file of the best so far.
                if _differ(writers[one], writers[other]) and not starts[one].get("daemon"):
                    return SharedFile(path, weights_differ=True)
                found = found or SharedFile(path, weights_differ=False)
    return found


def _differ(ours: list[Event], theirs: list[Event]) -> bool:
    weights = {event["step"]: event["weights"] for event in reversed(ours) if event["weights"]}
    first = {event["step"]: event["weights"] for event in reversed(theirs) if event["weights"]}
    return any(weights[step] != first[step] for step in weights.keys() & first.keys())


def world(plan: Plan, events: list[Event]) -> tuple[int, int] | None:
    """How many ranks trained together, and how many were asked for. None where that is left to the script."""
    size = max((event["world"] for event in of_kind(events, "joined")), default=0)
    savers = {event["rank"] for event in of_kind(events, "lone_save")}
    if not of_kind(events, "trains") or (not size and len(savers) > 1 and not shared_file(events)):
        return None  # each has a model and a file of its own
    is_stated = size and str(plan.source.settings.get("nproc")).isdecimal()
    if plan.torchrun is not None or is_stated or max(size, 1) < plan.nodes:
        return max(size, 1), plan.nodes * plan.nproc
    return None


def _process(event: Event) -> tuple[int, int]:
    return event["rank"], event["pid"]
