"""Names in the code that are also names on disk. Renaming one would lose what older runs have stored."""

import json
from typing import get_args

import msgspec
from harness import ROOT

from launcher.run.plan import load_plan
from launcher.run.records import AnyRecord
from launcher.shared import events, jsonlines

RUN = ROOT / "tests" / "fixtures" / "run-v1" / "run"


def assert_holds(now, stored):
    """Fields may have been added since."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(now[key], value)
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_holds(*pair)
    else:
        assert now == stored


def test_no_field_of_a_stored_plan_is_dropped():
    assert_holds(json.loads(msgspec.json.encode(load_plan(RUN))), json.loads((RUN / "plan.json").read_text()))


def test_no_field_of_a_stored_ledger_is_dropped():
    for line in jsonlines.read(RUN / "ledger.jsonl"):
        assert_holds(json.loads(msgspec.json.encode(msgspec.convert(line, AnyRecord))), line)


def test_the_kinds_of_the_ledger():
    kinds = "opened submitted detached started began resumed finished collapsed decided requeued noted ended"
    assert {record.__struct_config__.tag for record in get_args(AnyRecord)} >= set(kinds.split())


def test_the_first_releases_events_are_read():
    lines = jsonlines.read(RUN / "attempts" / "002" / "rank-0.events")
    read = events.decode_all(lines)
    assert [event.kind for event in read] == [line["kind"] for line in lines if line["kind"] != "loaded"]
    assert [(each.type, each.fatal) for each in events.of_type(read, events.ExceptionRaised)] == [
        ("KeyError", True)
    ]


def test_an_event_that_lacks_a_field_is_left_out():
    stamp = {"time": 1.0, "rank": 0, "pid": 1}
    lines = [{"kind": "saved", **stamp}, {"kind": "trains", **stamp}]
    assert events.decode_all(lines) == [events.Trains()]
