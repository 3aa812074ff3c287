"""Fills `{name}` placeholders in a command. Unknown names, `${name}` and other braces are left alone."""

import re
from collections.abc import Mapping

PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")
PER_ATTEMPT = ("node_rank", "master_addr", "port")


def fill(text: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)
