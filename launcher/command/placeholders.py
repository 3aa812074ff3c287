"""`{name}` in a command. Only known names are filled; `${name}` and all other braces stay as they are."""

import re
from collections.abc import Mapping

PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")
PER_ATTEMPT = ("node_rank", "master_addr", "port")


def fill(text: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)
