"""Reads the last value of each metric from a TensorBoard event file or a CSV file.

TensorBoard may be installed only where the trainer runs, so its few message types are decoded here.
"""

import csv
import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from launcher.shared import event_files

LARGEST_EVENT = 4096  # bytes; a larger one is an image, a histogram or a graph
HEAD, TAIL = 2**18, 2**22  # the bytes of a table in which its header, and its last values, are looked for
PREAMBLE = 20  # rows that may come before a header
_TIME_AND_STEP = re.compile(rb"(?:\x09.{8})?(?:\x10[\x80-\xff]*.)?", re.DOTALL)
_COUNTER = re.compile(r"(?:.*[ _./-])?(?:step|epoch|iter|iteration|update|batch|round)s?", re.IGNORECASE)
_NOT_A_COUNTER = re.compile(r"loss|acc|time|sec|per|lr|best", re.IGNORECASE)  # as in Lightning's `loss_step`
_QUALIFIERS = ("split", "phase", "mode", "stage", "metric", "tag")  # their cells say what a row measures
_NUMBER = re.compile(r"(?:tensor|np\.float\d+)\(([^,)]*).*|(.*?) ?%?")
_ABSENT = ("", "-", "na", "n/a", "none", "null")


class Scalar(NamedTuple):
    """A logged value, with the step or epoch that the script gave it."""

    value: float
    step: int | None = None


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The numbers and values of a protocol buffer's fields."""
    place = 0

    def varint() -> int:
        nonlocal place
        value = shift = 0
        while message[place] & 0x80:
            value, shift, place = value | (message[place] & 0x7F) << shift, shift + 7, place + 1
        place += 1
        return value | message[place - 1] << shift

    while place < len(message):
        number, kind = divmod(varint(), 8)
        if kind == 0:
            yield number, varint()
        else:
            size = varint() if kind == 2 else {1: 8, 5: 4}[kind]
            place += size
            yield number, message[place - size : place]


def _parts(message: int | bytes | None) -> dict[int, int | bytes]:
    return dict(_fields(message)) if isinstance(message, bytes) else {}


def _scalars(message: bytes) -> Iterator[tuple[str, Scalar]]:
    """The scalars of an `Event`. Field numbers are those of event.proto, summary.proto and tensor.proto."""
    event = _parts(message)
    step, summary = event.get(2, 0), event.get(5)
    for _, item in _fields(summary) if isinstance(summary, bytes) else ():
        value = _parts(item)
        tag, tensor, number = value.get(1), _parts(value.get(8)), value.get(2)
        if tensor.get(1) in (1, 2) and not tensor.get(2):  # float or double, with no dimensions
            number = tensor.get(4) or tensor.get(5) or tensor.get(6)
        if isinstance(tag, bytes) and isinstance(number, bytes) and isinstance(step, int):
            [found] = struct.unpack("<f" if len(number) == 4 else "<d", number)
            yield tag.decode(errors="replace"), Scalar(found, step)


def from_events(path: str) -> dict[str, Scalar]:
    # To decode every event would take ten times as long. A tag's events differ only in their time, their step
    # and their last four bytes, so only the last of each such series is decoded.
    last: dict[bytes, tuple[int, int]] = {}
    found: dict[str, Scalar] = {}
    with event_files.mapped(path) as data:
        for start, end in event_files.messages(data):
            if end - start <= LARGEST_EVENT and (head := _TIME_AND_STEP.match(data, start, end)):
                last[data[head.end() : end - 4]] = start, end
        for start, end in sorted(last.values()):
            with suppress(IndexError, KeyError, struct.error):
                if any(data[end : end + event_files.FOOTER]):  # after a crash a file may end in zeros
                    found.update(_scalars(data[start:end]))
    is_placeholder = "hp_metric" in found and found["hp_metric"].value == -1  # Lightning's
    hidden = {"epoch", "train/epoch", *["hp_metric"] * is_placeholder}
    return {tag: each for tag, each in found.items() if tag not in hidden and not tag.startswith("_hparams_")}


def _is_counter(name: str) -> bool:
    return bool(_COUNTER.fullmatch(name)) and not _NOT_A_COUNTER.search(name)


def _rows(data: bytes, delimiter: str) -> Iterator[list[str]]:
    text = io.StringIO(data.decode("utf-8-sig", errors="replace").replace("\0", ""), newline="")
    rows = ([cell.strip() for cell in row] for row in csv.reader(text, delimiter=delimiter))
    return (row for row in rows if any(row))


def _number(cell: str, decimal_comma: bool = False) -> float | None:
    match = _NUMBER.fullmatch(cell.replace("−", "-"))
    with suppress(ValueError):
        text = (match[1] or match[2] or "") if match else ""
        return float(re.sub(r"[.\s]", "", text).replace(",", ".") if decimal_comma else text)
    return None


def _header(head: bytes) -> tuple[list[str], str] | None:
    """The columns' names and the delimiter. None for a table of data, such as predictions.

    A table of metrics counts steps or epochs, or has a single row.
    """
    tables = {
        delimiter: [row for row in islice(_rows(head, delimiter), PREAMBLE) if row[1:]]
        for delimiter in ";\t,"
    }
    for delimiter, rows in sorted(tables.items(), key=lambda table: -len(table[1])):
        for row in rows:
            is_header = any(map(_is_counter, row)) or (len(rows) == 2 and row is rows[0])
            if is_header and all(_number(cell) is None for cell in row):
                return row, delimiter
    return None


def from_table(path: str, start: int, end: int, may_be_torn: bool) -> dict[str, Scalar]:
    """The values in the rows between two offsets. A last line without a line break `may_be_torn`."""
    with open(path, "rb") as file, suppress(csv.Error):
        if header := _header(file.read(HEAD)):
            data = file.read(max(0, end - file.seek(max(start, end - TAIL))))
            data = data.partition(b"\n")[2] if end - TAIL > start else data
            data = data[: data.rfind(b"\n") + 1] if may_be_torn else data
            names, delimiter = header
            decimal_comma = delimiter == ";" and bool(re.search(rb"\d,\d", data))
            return _last_values(_rows(data, delimiter), names, decimal_comma)
    return {}


def _last_values(rows: Iterator[list[str]], names: list[str], decimal_comma: bool) -> dict[str, Scalar]:
    counters = [place for place, name in enumerate(names) if _is_counter(name)]
    counters.sort(key=lambda place: "epoch" in names[place].lower())  # the finer one first
    qualifiers = [place for place, name in enumerate(names) if name.lower() in _QUALIFIERS]
    measured = [
        place
        for place, name in enumerate(names)
        if name and names.count(name) == 1 and place not in (*counters, *qualifiers)
    ]
    cells: dict[str, tuple[str, float | None]] = {}
    for row in (row for row in rows if row[1:]):
        row += [""] * (len(names) - len(row))
        counts = (_number(row[place], decimal_comma) for place in counters)
        step = next((count for count in counts if count is not None), None)
        if any(row[len(names) :]) or (step is None and any(row[place] for place in counters)):
            continue  # another table's row, the header again, or a row of totals
        prefix = "".join(f"{row[place]}/" for place in qualifiers if row[place])
        for place in measured:
            if row[place].lower() not in _ABSENT:
                cells[prefix + names[place]] = row[place], step
    values = {name: (_number(cell, decimal_comma), step) for name, (cell, step) in cells.items()}
    return {
        name: Scalar(value, int(step) if step is not None and abs(step) < 2**63 else None)
        for name, (value, step) in values.items()
        if value is not None
    }
