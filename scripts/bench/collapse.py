#!/usr/bin/env python3
"""Replays the collapse rule on loss curves that are labelled by held-out scores, never by the rule.

A model wrote the labelling rule. A run fell back if it lost half of its gain for good. It is healthy if it
met no fault and kept four fifths, or if its loss rises by design; ten bad batches are no fault. Runs in
between, and those that never learned or end non-finite, count towards neither target.

Twenty seeds, two models, four DeepOBS problems and all of modded-nanogpt are held out. The exit status is 1
when a target is missed.
"""

import argparse
import json
import math
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from launcher.policy.collapse import Collapse, CollapseDetector

# The part that the rule was tuned on. All the rest is held out.
TUNING_SEEDS = range(10)
TUNING_PROBLEMS = {"cifar10_3c3d", "mnist_vae", "quadratic_deep", "svhn_wrn164"}
UNTUNED_MODELS = {"convnet", "recurrent"}

# Where the loss rises by design, every alarm counts as false, however well the run went.
BY_DESIGN = {"GAN", "KL annealing", "policy gradient", "DQN", "near zero", "curriculum"}


class Run(NamedTuple):
    name: str
    kind: str
    tuning: bool
    losses: list[tuple[int, float]]
    checks: list[tuple[int, float, float]]  # step, held-out error, held-out loss
    floor: float = 0  # the error of a model that has learned the problem
    fault: int | None = None


def provoked(folder: Path) -> Iterator[Run]:
    for path in sorted(folder.glob("*.json")):
        run = json.loads(path.read_text())
        tuning = run["seed"] in TUNING_SEEDS and run["problem"] not in UNTUNED_MODELS
        name, losses = f"{path.stem} {run['problem']}", list(enumerate(run["losses"]))
        yield Run(name, run["kind"], tuning, losses, run["checks"], fault=run["fault"])


def deepobs(folder: Path) -> Iterator[Run]:
    for problem in sorted(path for path in folder.iterdir() if any(path.glob("*/*/*.json"))):
        runs = []
        for path in sorted(problem.glob("*/*/*.json")):
            run = json.loads(path.read_text())
            every, losses = run["train_log_interval"], run["minibatch_train_losses"]
            epoch = every * len(losses) // run["num_epochs"]
            errors = [1 - right for right in run.get("test_accuracies", [])] or run["test_losses"]
            checks = [
                (epoch * n, *pair) for n, pair in enumerate(zip(errors, run["test_losses"], strict=True))
            ]
            curve = [(every * n, loss) for n, loss in enumerate(losses)]
            runs.append(Run(str(path), "DeepOBS", problem.name in TUNING_PROBLEMS, curve, checks))
        floor = min(error for run in runs for _, error, _ in run.checks if math.isfinite(error))
        yield from (run._replace(floor=floor) for run in runs)


def nanogpt(folder: Path) -> Iterator[Run]:
    for path in sorted(path for path in folder.rglob("*") if path.suffix in (".txt", ".log")):
        text = path.read_text(errors="replace")
        losses, checks = (
            [
                (int(step), float(loss))
                for step, loss in re.findall(rf"(?m)^step:(\d+)/\d+ {name}:(\S+)", text)
            ]
            for name in ("train_loss", "val_loss")
        )
        if losses and checks:
            yield Run(str(path), "modded-nanogpt", False, losses, [(n, v, v) for n, v in checks], floor=3.28)


def label(run: Run) -> tuple[str, int | None]:
    """What became of the run, and the step of the damage if it fell back."""
    if run.kind in BY_DESIGN:
        return "healthy", None
    if not all(math.isfinite(loss) for _, loss in run.losses[-5:]):
        return "non-finite", None
    steps, errors, losses = zip(*run.checks, strict=True)
    gains = [errors[0] - error if math.isfinite(error) else -math.inf for error in errors]
    peak = max(gains)
    exploded = not median(losses[-3:]) < 10 * abs(losses[0])
    if peak < (errors[0] - run.floor) / 3:
        return "never learned, exploded" if exploded else "never learned, flat", None
    kept = max(n for n, gain in enumerate(gains) if gain > peak / 2)
    if len(gains) - kept > max(3, len(gains) / 10):
        return "fell back", steps[kept + 1] if run.fault is None else run.fault
    if exploded or median(gains[-3:]) < 0.8 * peak:
        return "partly damaged", None
    learned = next(n for n, gain in enumerate(gains) if gain > 0.8 * peak)
    lost = [step for step, gain in zip(steps[learned:], gains[learned:], strict=True) if gain < peak / 2]
    if len(lost) > 1 and lost[-1] - lost[0] >= 200:
        return "fell back and recovered", None
    return "healthy" if run.fault is None else "struck, score held", None


def replay(losses: list[tuple[int, float]]) -> tuple[tuple[int, Collapse] | None, Collapse | None]:
    """The first live alarm with its step, and the answer at the end."""
    detector, live = CollapseDetector(), None
    for step, loss in losses:
        detector.add(step, loss)
        if not live and (found := detector.collapse()):
            live = step, found
    return live, detector.collapse(ended=True)


def spread(values: list[int]) -> str:
    if len(values) < 2:
        return str(values)
    return (
        f"median {median(values):.0f}, 9 in 10 within {quantiles(values, n=10, method='inclusive')[-1]:.0f}"
    )


def report(runs: Iterator[Run], verbose: bool) -> bool:
    """Prints the figures, and says whether they meet the targets."""
    rows, delays, leads = defaultdict(Counter), defaultdict(list), defaultdict(list)
    for run in runs:
        outcome, damage = label(run)
        live, end = replay(run.losses)
        alarm = live[1] if live else end
        for kind in (run.kind, "ALL"):
            rows[outcome, kind].update(runs=1, live=bool(live), end=bool(end), either=bool(alarm))
        if verbose and outcome == ("healthy" if alarm else "fell back"):
            print(f"{outcome}: {run.kind}, {run.name}: {live}, {end}")
        if outcome == "healthy":  # as if it had begun at a checkpoint of its own
            resumed = replay(run.losses[len(run.losses) // 2 :])
            rows["healthy, second half alone", "ALL"].update(
                runs=1, live=bool(resumed[0]), end=bool(resumed[1]), either=any(resumed)
            )
        if outcome == "fell back" and alarm and run.fault is not None:
            pace = "gradual" if run.kind == "rate ramp" else "sudden"  # a ramp's first steps do no harm
            leads[pace].append(damage - alarm.onset)
            delays[pace] += [live[0] - damage] if live else []
    print(f"{'label':<28}{'kind':<20}{'runs':>6}{'live':>6}{'end':>6}{'either':>8}")
    for (outcome, kind), row in sorted(rows.items()):
        print(f"{outcome:<28}{kind:<20}{row['runs']:6}{row['live']:6}{row['end']:6}{row['either']:8}")
    for pace, steps in sorted(leads.items()):
        early, late = [lead for lead in steps if lead >= 0], [-lead for lead in steps if lead < 0]
        print(f"{pace} faults, steps to the live alarm: {spread(delays[pace])}")
        print(f"  onset at or before the fault: {len(early)} of {len(steps)}; steps early: {spread(early)}")
        print(f"  onset after the fault: {len(late)}; steps late: {spread(late)}")
    healthy, fell = rows["healthy", "ALL"], rows["fell back", "ALL"]
    return healthy["either"] <= 0.01 * healthy["runs"] and fell["either"] >= 0.9 * fell["runs"]


def cost() -> float:
    """Microseconds of CPU time for one loss."""
    detector, began = CollapseDetector(), time.process_time()
    for step in range(10**6):
        detector.add(step, 1 / (1 + step) + step * 7 % 11 / 100)
    return time.process_time() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provoked", type=Path, help="a folder that collapse_runs.py wrote")
    parser.add_argument("--deepobs", type=Path, help="a checkout of fsschneider/DeepOBS_Baselines")
    parser.add_argument("--nanogpt", type=Path, help="a folder of KellerJordan/modded-nanogpt's records")
    parser.add_argument("--tuning", action="store_true", help="replay the part that the rule was tuned on")
    parser.add_argument("--verbose", action="store_true", help="name each miss and each false alarm")
    arguments = parser.parse_args()
    sources = [(read, getattr(arguments, read.__name__)) for read in (provoked, deepobs, nanogpt)]
    if not any(folder for _, folder in sources):
        parser.error("give at least one folder of curves")
    runs = (
        run for read, folder in sources if folder for run in read(folder) if run.tuning == arguments.tuning
    )
    met = report(runs, arguments.verbose)
    print(f"microseconds for each loss: {cost():.2f}")
    return not met


if __name__ == "__main__":
    sys.exit(main())
