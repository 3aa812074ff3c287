"""Names the rank that the others wait for, and says whether it works."""

from launcher.diagnosis import stacks
from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.stalls.waiting import suspects, waiters
from launcher.diagnosis.stalls.wording import located, name_of, name_ranks
from launcher.shared.positions import Position

LATE = "{} never reached the collective that the others are in. See what holds it up."
SLOW = (
    "{} was still working while the others waited. Raise the process group's timeout. Or share that work "
    "among the ranks."
)
WORKER = (
    "A lock or a thread pool that is copied by fork is the usual cause. Use num_workers=0. "
    "multiprocessing_context='spawn' avoids the copy."
)
SAME_COLLECTIVE = "Every rank has entered it, which points at the network or a GPU, and not at the script."


def describe_hang(positions: list[Position]) -> Diagnosis:
    waiting = waiters(positions)
    free = [each for each in suspects(positions) if not each.has_left] or suspects(positions)
    stuck = [
        each for each in free if stacks.waits_for_worker(each.stack) and not (each.is_busy or each.moves)
    ]
    late = stuck or _behind(free, waiting)
    answer = Diagnosis("hang", "No rank is making progress.", advice=advice("hang"))
    answer.facts = ["in_backward"] if any(stacks.in_backward(each.stack) for each in waiting) else []
    who = name_ranks(late)
    if waiting and late:
        first = late[0]
        state = "is working" if first.moves else "spins" if first.is_busy else "is stuck"
        answer.summary = f"The other ranks wait for {who}, which {state}{stacks.functions(first.stack)}."
        answer.advice = (SLOW if first.moves else LATE).format(who.capitalize())
        answer.facts.append("culprit")
        answer.facts += ["late_rank_works"] if all(each.moves for each in late) else []
        answer.facts += ["late_rank_busy"] if all(each.is_busy or each.wakes for each in late) else []
    elif waiting and (collective := waiting[0].pending):
        answer.summary, answer.advice = f"All ranks wait in {name_of(collective)}.", SAME_COLLECTIVE
    elif positions and not any(each.is_rank for each in positions):
        answer.summary = "The command hangs before its first step."
        answer.advice = "See what that line waits for. If it only needs longer, raise hang.startup."
    if stuck:
        answer.summary = f"A data loader's worker of {who} is stuck{stacks.functions(stuck[0].worker)}."
        answer.advice = WORKER
        answer.facts.append("worker_stuck")
    return located(answer, late if waiting or stuck or len(late) == 1 else [], positions)


def _behind(free: list[Position], waiting: list[Position]) -> list[Position]:
    """Of the ranks that do not wait, those that owe the others a collective, or else all."""
    wanted = {(each.group, each.number) for each in (p.pending for p in waiting) if each}
    owing = [p for p in free if any((each.group, each.number + 1) in wanted for each in p.collectives)]
    late = [p for p in owing if wanted.isdisjoint((c.group, c.number) for c in p.collectives)] or free
    return sorted(late, key=lambda each: each.is_busy or each.moves)
