"""The soak's counts: which runs are still due, and the tables at the end."""

import math
import threading
from collections import Counter


class Quota:
    """Shares a total of faults equally between the kinds, and hands it out a run at a time."""

    def __init__(self, names, total, per_run):
        self._left = dict.fromkeys(names, math.ceil(total / len(names)))
        self._per_run, self._runs, self._lock = per_run, 0, threading.Lock()

    def take(self):
        """The next run's number, kind and faults; None if the runs under way will meet the total."""
        with self._lock:
            name = max(self._left, key=self._left.get)
            if not (faults := min(self._per_run, self._left[name])):
                return None
            self._left[name] -= faults
            self._runs += 1
            return self._runs - 1, name, faults

    def give_back(self, name, faults):
        with self._lock:
            self._left[name] += faults


def table(pairs):
    """How often each (row, column) occurs, with the sums."""
    counts = Counter(pairs)
    rows, columns = (sorted({pair[side] for pair in counts}) for side in (0, 1))
    cells = [[counts[row, column] for column in columns] for row in rows]
    cells.append([sum(column) for column in zip(*cells, strict=True)])
    lines = [["", *columns, "all"]]
    lines += [[row, *own, sum(own)] for row, own in zip([*rows, "all"], cells, strict=True)]
    return "\n".join(f"{first:<21}" + "".join(f"{each:>13}" for each in rest) for first, *rest in lines)


def summary(trials):
    strikes = [(trial.kind.name, *strike) for trial in trials for strike in trial.struck]
    landings = [landed for trial in trials for landed in trial.landings]
    yield f"{len(strikes)} faults over {sum(bool(trial.struck) for trial in trials)} runs"
    if strikes:
        yield table((fault, kind) for kind, fault, _ in strikes) + "\n"
        yield table((moment, kind) for kind, _, moment in strikes) + "\n"
        yield table((fault, moment) for _, fault, moment in strikes) + "\n"
    yield f"{len(landings)} landings, {sum(not each.difference for each in landings)} of them exact"
    for difference, count in Counter(filter(None, (each.difference for each in landings))).most_common():
        yield f"  {count} not exact: {difference}"
    refusals = Counter(f"{trial.kind.name}: {reason}" for trial in trials for reason in trial.refusals)
    yield f"{refusals.total()} attempts fell back"
    yield from (f"  {count} of {reason}" for reason, count in refusals.most_common())
    yield f"{sum(trial.gave_up for trial in trials)} times a run gave up and was resumed"
    yield f"{sum(bool(trial.broken) for trial in trials)} runs broke a promise"
