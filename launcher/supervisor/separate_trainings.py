"""Notices a command that, started once on each node, trains a model of its own on each. Pure."""

from launcher.command.rewordings import other_ways
from launcher.diagnosis.result import Diagnosis
from launcher.run.plan import Plan
from launcher.shared.events import Event, RankStarted, Trains, of_type

PATIENCE = 15.0  # seconds, as a script may take a trial step before it joins a process group


def may_train_apart(plan: Plan) -> bool:
    return plan.nodes > 1 and plan.runs_once_per_node


def trainers(events: list[Event]) -> list[Event]:
    """The latest start of each process that trains."""
    training = {event.process for event in of_type(events, Trains)}
    latest = {(start.node, start.pid): start for start in of_type(events, RankStarted)}
    return [start for start in latest.values() if start.process in training]


def refusal(plan: Plan, starts: list[Event]) -> Diagnosis | None:
    """Why the run may not go on, if these processes show separate trainings."""
    grouped = [start for start in of_type(starts, RankStarted) if start.world > 1]
    if grouped:
        nodes = {start.node for start in grouped if start.rank == 0}
    elif any("{node_rank}" in word for word in (*plan.command, *plan.env.values())):
        return None  # the user has given each node work of its own
    else:
        nodes = {start.node for start in of_type(starts, RankStarted)}
    if len(nodes) < 2 or not may_train_apart(plan):
        return None
    summary = f"The command ran once on each of {plan.nodes} nodes, and each trained a model of its own."
    return Diagnosis("user_error", summary, advice=other_ways(plan))
