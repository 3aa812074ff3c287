"""Finds, in the stacks of a hung run, the rank that the others wait for."""

import linecache
import re
from collections import Counter

from launcher.diagnosis import lines
from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis, Line
from launcher.diagnosis.tracebacks import Frame, parse_frame

THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .{0,200}most recent call first\):", re.MULTILINE)
BACKWARD = re.compile(r"torch/autograd/")
WAITING = re.compile(r"torch/(?:autograd/|distributed/|nn/parallel/distributed|nn/modules/_functions|cuda/)")
OURS = re.compile(r"/launcher/probe/")


def blame(stacks: dict[int, str]) -> Diagnosis:
    """Diagnose a hang from each rank's faulthandler dump. A rank with an empty one is stopped or stuck."""
    frames = {rank: _main_thread(text) for rank, text in sorted(stacks.items())}
    waiting = [rank for rank, stack in frames.items() if stack and WAITING.search(stack[0].path)]
    busy = [rank for rank in frames if rank not in waiting]
    culprit = busy[0] if len(busy) == 1 and waiting else _odd_one({r: frames[r] for r in busy or waiting})

    answer = Diagnosis("hang", "No rank is making progress.", advice=advice("hang"))
    if any(BACKWARD.search(frames[rank][0].path) for rank in waiting):
        answer.facts.append("in_backward")
    places = {rank: _place(stack) for rank, stack in frames.items()}
    if culprit is not None:
        answer.rank, answer.where = culprit, places[culprit]
        answer.summary = f"The other ranks wait for rank {culprit}."
        answer.advice = (
            f"Rank {culprit} never reached the collective that the others are in. See what holds it up."
        )
        answer.facts.append("culprit")
    elif len(set(places.values())) == 1:
        answer.where = next(iter(places.values()))
        answer.rank = next(iter(places)) if len(places) == 1 else None
    for place in list(dict.fromkeys([answer.where, *places.values()]))[:6]:
        if ranks := [str(rank) for rank in places if places[rank] == place]:
            who = ", ".join(ranks[:8]) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
            answer.evidence.append(Line(f"rank {who}: {place or 'gave no stack'}"))
    return answer


def _main_thread(text: str) -> list[Frame]:
    """The main thread's frames, innermost first. faulthandler prints that thread last."""
    frames = (parse_frame(line) for line in lines.split(THREAD.split(text)[-1]))
    return [frame for frame in frames if frame and not OURS.search(frame.path)]


def _odd_one(frames: dict[int, list[Frame]]) -> int | None:
    """The one rank that is somewhere else, when all the others are in the same place."""
    places = {rank: tuple((frame.path, frame.line) for frame in stack) for rank, stack in frames.items()}
    counts = Counter(places.values())
    alone = [rank for rank, place in places.items() if counts[place] == 1]
    return alone[0] if len(counts) == 2 and len(alone) == 1 else None


def _place(stack: list[Frame]) -> str | None:
    frame = next((frame for frame in stack if frame.is_users), stack[0] if stack else None)
    if frame is None:
        return None
    frame.source = linecache.getline(frame.path, frame.line).strip()
    return frame.place
