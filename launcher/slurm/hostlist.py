"""SLURM's short form of a list of nodes, such as `gpu[08-11,15],login1`. Pure."""

import re


def expand(text: str) -> list[str]:
    """The names in a list as SLURM prints it."""
    return [name for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text) for name in _names(group)]


def _names(group: str) -> list[str]:
    match = re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", group)
    if not match:
        return [group]
    head, ranges, tail = match.groups()
    numbers: list[str] = []
    for first, _, last in (each.partition("-") for each in ranges.split(",")):
        numbers += (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))
    return [head + number + rest for number in numbers for rest in _names(tail)]
