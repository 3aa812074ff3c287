"""Checks that compare the ranks of an attempt: their weights, files, loaders and number. Pure."""

from collections import defaultdict
from itertools import pairwise

from launcher.policy.verdict import SharedFile
from launcher.run.plan import Plan
from launcher.shared.events import (
    Event,
    JoinedGroup,
    LoneSave,
    LossesFailed,
    RankStarted,
    ReplicaSample,
    TrainingLoader,
    Trains,
    of_type,
)


def differing_ranks(events: list[Event]) -> tuple[int, int] | None:
    """Two ranks whose weights came apart, and were not brought together again at the end."""
    samples: dict[tuple[object, ...], dict[int | None, dict[int, ReplicaSample]]] = defaultdict(dict)
    for event in of_type(events, ReplicaSample):
        model = event.segment, event.group, event.shapes
        samples[model].setdefault(event.step, {})[event.rank] = event
    for by_step in samples.values():
        final = by_step.pop(None, {})
        shared = [ranks for ranks in by_step.values() if len(ranks) > 1]
        at_end, on_the_way = _apart(final), _apart(shared[-1]) if shared else None
        if at_end and all(event.untouched for event in final.values()):
            return at_end
        if on_the_way and (at_end or len(final) < 2):
            return on_the_way
    return None


def _apart(by_rank: dict[int, ReplicaSample]) -> tuple[int, int] | None:
    """Under DDP every tensor must agree. Without it, ranks may have tensors of their own as well."""
    for (first, one), (second, other) in pairwise(sorted(by_rank.items())):
        differences = [a != b for a, b in zip(one.weights, other.weights, strict=False)]
        if all(differences) if one.group is None else any(differences):
            return first, second
    return None


def source_of_nan(events: list[Event]) -> int | None:
    """The rank whose loss failed before any other's. The gradients then carried that to all."""
    since = {event.rank: event.step for event in of_type(events, LossesFailed)}
    first = [rank for rank, step in since.items() if step == min(since.values())]
    return first[0] if len(first) == 1 else None


def shared_file(events: list[Event]) -> SharedFile | None:
    """A checkpoint file that several processes write side by side, without being in a process group."""
    starts = {event.process: event for event in of_type(events, RankStarted)}
    saves: dict[str, dict[tuple[int, int], list[LoneSave]]] = defaultdict(lambda: defaultdict(list))
    for event in of_type(events, LoneSave):
        if event.process in starts:
            saves[event.path][event.process].append(event)
    found = None
    for path, writers in saves.items():
        for one, other in pairwise(sorted(writers, key=lambda process: starts[process].time)):
            if one[0] != other[0] or starts[other].time < writers[one][-1].time:
                # A pool's workers may take turns at a file of the best model so far.
                if _differ(writers[one], writers[other]) and not starts[one].daemon:
                    return SharedFile(path, weights_differ=True)
                found = found or SharedFile(path, weights_differ=False)
    return found


def _differ(ours: list[LoneSave], theirs: list[LoneSave]) -> bool:
    """Whether two processes saved different weights at the same step."""
    one, other = ({e.step: e.weights for e in reversed(saves) if e.weights} for saves in (ours, theirs))
    return any(one[step] != other[step] for step in one.keys() & other.keys())


def uneven_loaders(events: list[Event]) -> dict[str, int]:
    """For each training loader that is longer than its peers, as `RANK:LABEL`, the shortest one's length."""
    by_rank: dict[int, list[TrainingLoader]] = defaultdict(list)
    for event in of_type(events, TrainingLoader):
        by_rank[event.rank].append(event)
    cuts: dict[str, int] = {}
    for peers in zip(*by_rank.values(), strict=False):
        shortest = min(each.length for each in peers)
        cuts |= {f"{each.rank}:{each.label}": shortest for each in peers if each.length > shortest}
    return cuts


def world(plan: Plan, events: list[Event]) -> tuple[int, int] | None:
    """How many ranks trained together, and how many were asked for. None where that is left to the script."""
    size = max((event.world for event in of_type(events, JoinedGroup)), default=0)
    savers = {event.rank for event in of_type(events, LoneSave)}
    if not of_type(events, Trains) or (not size and len(savers) > 1 and not shared_file(events)):
        return None  # each process has a model and a file of its own
    # Nodes may differ in their ranks, so what torchrun or srun told the first of them counts.
    told = next((event.world for event in of_type(events, RankStarted)), 1)
    if plan.has_tasks:  # a task may start further ranks
        return max(size, 1), max(size, told, plan.nodes)
    if plan.counts_gpus and plan.torchrun is not None:
        return max(size, 1), told
    is_stated = size and str(plan.source.settings.get("nproc")).isdecimal()
    if plan.torchrun is not None or is_stated or max(size, 1) < plan.nodes:
        return max(size, 1), plan.nodes * plan.nproc
    return None
