"""Finds a rank that is persistently slower than the rest, from the paces that the ranks report. Pure."""

from statistics import median

from launcher.supervisor.node.interface import NodeState

REPORTS = 3  # in a row
RATIO = 1.5  # of the others' own time
SHARE, SECONDS = 0.2, 0.02  # what it must cost each step, at the least


class Stragglers:
    """Follows the ranks of one attempt, and names each slow one once."""

    def __init__(self) -> None:
        self._slow: dict[int, set[int]] = {}  # rank: the steps of its latest reports, while all were slow
        self._named: set[int] = set()

    def look(self, hosts: list[str], states: list[NodeState]) -> str | None:
        ranks = [(host, rank) for host, state in zip(hosts, states, strict=True) for rank in state.ranks]
        paces = [(rank.pace.own, rank.rank, host, rank.pace) for host, rank in ranks if rank.pace]
        if len(paces) < max(2, len(ranks)):
            return None
        *others, (own, rank, host, pace) = sorted(paces, key=lambda each: each[:2])
        usual = median(each[0] for each in others)
        is_slow = own > RATIO * usual and own - usual > max(SHARE * pace.whole, SECONDS)
        self._slow = {rank: self._slow.get(rank, set()) | {pace.step}} if is_slow else {}
        if len(self._slow.get(rank, ())) < REPORTS or rank in self._named:
            return None
        self._named.add(rank)
        return (
            f"rank {rank} on {host} is persistently slower than the rest: it takes {own:.2g} s to load a "
            f"batch and run the forward pass, and the others {usual:.2g} s, in a step of {pace.whole:.2g} s"
        )
