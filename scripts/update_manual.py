"""Writes the manual's tables of remedies and facts from the code."""

import re
from pathlib import Path

from launcher.policy.remedies import CATALOGUE
from launcher.policy.rules import FACTS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "remedies.md"
VALUES = {bool: "", float: "X", str: "A-B"}


def remedy_rows():
    for name, remedy in CATALOGUE.items():
        value = VALUES[remedy.kind]
        by = f"the {remedy.by}"
        spelling = f"{name}:{value}" if value else name
        yield f"`{spelling}`", remedy.meaning.format(value), by, "yes" if remedy.numerics else "no"


def with_table(text, first_heading, rows):
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(rf"(?m)(^\| {first_heading} \|.*\n.*\n)(?:\|.*\n)*", lambda table: table[1] + body, text)


text = with_table(PAGE.read_text(), "Remedy", remedy_rows())
PAGE.write_text(with_table(text, "Fact", ((f"`{name}`", meaning) for name, meaning in FACTS.items())))
