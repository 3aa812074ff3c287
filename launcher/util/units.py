"""Parses and formats sizes, durations and counts."""

import re

from launcher.util.errors import UsageError

_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?)"
_SIZE = re.compile(rf"{_NUMBER}(?:e\+?(\d\d?))? ?(?:([kmgtp])(i?))?b?")
_SPAN = re.compile(rf"{_NUMBER} ?(d|h|min|m|s) ?")
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}


def parse_bytes(value: str | float) -> int:
    """`1000`, `5e9`, `50GB`, `50G` or `2GiB`."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match:
        raise UsageError(f"{value!r} is not a size. Write it as in 500MB, 50GB or 2TiB.")
    number, exponent, prefix, binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    return round(float(number) * 10 ** int(exponent or 0) * (1024 if binary else 1000) ** power)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def parse_duration(value: str | float) -> float:
    """Seconds, from `90`, `45m`, `8h` or `1d12h`."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not text or _SPAN.sub("", text):
        raise UsageError(f"{value!r} is not a duration. Write it as in 90s, 45m, 8h or 1d12h.")
    return sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))


def format_duration(seconds: float) -> str:
    """At most two units: `0.4s`, `41s`, `3m 20s`, `2d 5h`."""
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s")]
    first = next(index for index, (count, _) in enumerate(parts) if count)
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
