import pytest

from launcher.util.errors import UsageError
from launcher.util.units import format_bytes, format_duration, parse_bytes, parse_duration


@pytest.mark.parametrize(
    "text, size",
    [(1000, 1000), ("5e9", 5 * 10**9), ("1.5 GB", 15 * 10**8), ("50G", 50 * 10**9), ("2KiB", 2048)],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text, seconds", [(90, 90), ("45m", 2700), ("1d12h", 129600), ("1h 30min", 5400)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_bytes, parse_duration])
@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "soon", "5 parsecs", "9" * 400])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(UsageError):
        parse(text)


def test_formats():
    assert list(map(format_bytes, (0, 999, 999_999, 1_234_567_890))) == ["0 B", "999 B", "1 MB", "1.23 GB"]
    spans = (0.42, 59.7, 200, 3600, 190_000)
    assert list(map(format_duration, spans)) == ["0.4s", "1m", "3m 20s", "1h", "2d 4h"]
