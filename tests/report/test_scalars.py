"""Reading the last values from event files, as the real TensorBoard writes them, and from CSV files."""

import math

import numpy
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from launcher.report import scalars


def write_events(path, *logged):
    with path.open("wb") as file:
        for step, tag, value in logged:
            event = Event(wall_time=1.5, step=step)
            if isinstance(value, float):
                event.summary.value.add(tag=tag, simple_value=value)
            else:
                event.summary.value.add(tag=tag, tensor=make_tensor_proto(value))
            RecordWriter(file).write(event.SerializeToString())
    return str(path)


def test_the_last_scalar_of_each_tag(tmp_path):
    path = write_events(
        tmp_path / "tfevents",
        (0, "once", 0.0),
        (0, "hp_metric", -1.0),
        *((step, "loss", 1 / step) for step in (1, 200, 2**20)),
        (7, "préc", math.inf),
        (3, "double", numpy.float64(0.1).reshape(())[...]),
        (4, "single", numpy.array(0.5, "float32")),
        (5, "vector", numpy.ones(2, "float32")),
        (6, "text", "four"),
    )
    assert scalars.from_events(path) == {
        "once": (0, 0),
        "loss": (2**-20, 2**20),
        "préc": (math.inf, 7),
        "double": (0.1, 3),
        "single": (0.5, 4),
    }


def test_a_torn_event_gives_no_value(tmp_path):
    path = tmp_path / "tfevents"
    write_events(path, (1, "a", 1.0), (2, "a", 1.1))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert scalars.from_events(str(path)) == ({"a": (1, 1)} if size >= len(whole) // 2 else {})
    path.write_bytes(whole[:-6] + bytes(100))
    assert scalars.from_events(str(path)) in ({}, {"a": (1, 1)})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("epoch,step,loss_step,acc\n0,9,2,\n0,9,,0.5\n1,19,1,\n", {"loss_step": (1, 19), "acc": (0.5, 9)}),
        ("\ufeffMy run\r\n\r\nEpoch;acc\r\n1;0,25\r\nmean;9\r\n", {"acc": (0.25, 1)}),
        ("   epoch,   metrics/mAP\n       3,        0.75\n", {"metrics/mAP": (0.75, 3)}),
        (',iter,loss,acc\n0,5,"tensor(0.5, grad_fn=<X>)",75%\n', {"loss": (0.5, 5), "acc": (75, 5)}),
        ("epoch\tsplit\tloss\n1\ttrain\t2\n1\tval\t3\n", {"train/loss": (2, 1), "val/loss": (3, 1)}),
        ("step,loss\n1,2\nstep,loss\n2,1\n", {"loss": (1, 2)}),
        ("step,loss\n1,2\n2,failed\n", {}),
        ("step,loss\n1,2\n2,0.1", {"loss": (2, 1)}),
        ("step;loss;seen\n1.000;0,5;64.000\n", {"loss": (0.5, 1000), "seen": (64_000, 1000)}),
        ("f1,model\n0.5,vit\n", {"f1": (0.5, None)}),
        ("id,prediction\n1,0.5\n2,0.7\n", {}),
        ("", {}),
    ],
)
def test_tables_as_people_write_them(tmp_path, text, expected):
    path = tmp_path / "metrics.csv"
    assert scalars.from_table(str(path), 0, path.write_bytes(text.encode()), may_be_torn=True) == expected


def test_only_the_end_of_a_large_table_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(scalars, "TAIL", 25)
    path = tmp_path / "metrics.csv"
    size = path.write_text("step,early,loss\n0,1,\n" + "".join(f"{step},,{step}\n" for step in range(100)))
    assert scalars.from_table(str(path), 0, size, may_be_torn=False) == {"loss": (99, 99)}
