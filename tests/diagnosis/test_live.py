"""An attempt's streams, events and exit status together; several nodes; and the stacks of a hang."""

import pytest
from logs import OOM, PEER, SITE, slurm, steps, torchrun_report, traceback

from launcher.diagnosis.live import NodeEvidence, blame, combine, examine
from launcher.shared.events import decode

BUG = "KeyError: 'label'"


def event(kind, rank, time=1.0, **fields):
    return decode({"kind": kind, "rank": rank, "time": time, "pid": 1, **fields})


def raised(rank, error, time=1.0, fatal=True, inner=()):
    kind, _, message = error.partition(": ")
    text = traceback(error, *inner)
    return event("exception", rank, time, type=kind, message=message, traceback=text, fatal=fatal)


@pytest.fixture
def look(tmp_path):
    def look(streams, *events, exit_code=1, host="a", **more):
        paths = [(rank, tmp_path / f"{rank}.err") for rank in streams]
        for rank, path in paths:
            path.write_text(streams[rank])
        starts = [event("start", rank, 0.0) for rank in streams if rank is not None]
        return examine(NodeEvidence(host, exit_code, paths, [*starts, *events], **more))

    return look


def test_the_cause_beats_an_earlier_echo_and_torchruns_guess(look):
    streams = {0: traceback(PEER), 1: steps(0, 2) + traceback(BUG), None: torchrun_report(0)}
    answer = look(streams, raised(0, PEER, 1.0), raised(1, BUG, 2.0), event("fact", 0, name="accumulates"))
    assert (answer.cls, answer.rank, answer.host, answer.time) == ("user_error", 1, "a", 2.0)
    assert (answer.where, answer.facts, answer.echoes) == (
        "train.py:11: step(batch)",
        ["accumulates"],
        [PEER],
    )
    assert (answer.evidence[-1].file, answer.evidence[-1].number) == ("1.err", 8)


def test_of_two_causes_the_earlier_wins(look):
    answer = look({0: "", 1: ""}, raised(0, BUG, 2.0), raised(1, OOM, 1.0))
    assert (answer.cls, answer.rank, answer.related) == ("cuda_oom", 1, ["user_error"])


def test_a_rank_that_was_ended_while_it_handled_its_error(look):
    answer = look({0: "", 1: "", None: torchrun_report(0)}, raised(1, BUG, fatal=False), raised(0, PEER, 2.0))
    assert (answer.cls, answer.rank) == ("user_error", 1)


@pytest.mark.parametrize(("oom_killed", "wanted"), [(False, "killed"), (True, "host_oom")])
def test_a_kill_beats_a_caught_error_and_an_echo(look, oom_killed, wanted):
    streams = {0: traceback(PEER), 1: traceback(OOM), None: torchrun_report(1, -9)}
    answer = look(streams, raised(0, PEER), oom_killed=oom_killed)
    assert (answer.cls, answer.rank) == (wanted, 1)


def test_an_error_that_the_script_printed_before_it_gave_up(look):
    assert look({0: traceback(OOM, caught=True)}, raised(0, "SystemExit: 1")).cls == "cuda_oom"


def test_the_stream_explains_a_device_assert(look):
    line = "Loss.cu:1: f: thread: [0,0,0] Assertion `t >= 0 && t < n_classes` failed.\n"
    answer = look({0: line}, raised(0, "RuntimeError: CUDA error: device-side assert triggered"))
    assert (answer.cls, answer.rank) == ("index_out_of_range", 0)


@pytest.mark.parametrize(
    ("error", "source", "wanted", "related"),
    [
        ("SystemExit: 1", "sys.exit(1)", "nan_loss", []),
        ("RuntimeError: stop", 'raise RuntimeError("stop")', "nan_loss", []),
        (BUG, "batch[key]", "user_error", ["nan_loss"]),
        (
            "RuntimeError: Expected to have finished reduction in the prior",
            "f()",
            "ddp_unused_parameters",
            ["nan_loss"],
        ),
    ],
)
def test_after_a_non_finite_loss(look, error, source, wanted, related):
    failure = raised(0, error, inner=[("/code/train.py", "step", source)])
    answer = look({0: ""}, failure, event("fact", 0, name="nonfinite_loss"))
    assert (answer.cls, answer.related) == (wanted, related)


def test_non_finite_weights(look):
    answer = look(
        {0: traceback(PEER), 1: ""}, raised(0, PEER), event("nonfinite", 1, 2.0, step=7, what="weights")
    )
    assert (answer.cls, answer.rank) == ("nan_loss", 1)


@pytest.mark.parametrize(
    ("exit_code", "wanted"),
    [(None, "none"), (0, "none"), (3, "unknown"), (-9, "killed"), (-11, "native_crash")],
)
def test_an_exit_status_alone(look, exit_code, wanted):
    assert look({None: steps(0, 2)}, exit_code=exit_code).cls == wanted


def test_what_we_ended_is_no_evidence(look):
    streams = {0: steps(0, 5, "nan") + traceback(OOM, caught=True), None: slurm() + "Killed\n"}
    assert look(streams, exit_code=None).cls == "none"


def test_cudnn_is_a_fact(look):
    assert look({0: ""}, raised(0, "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")).facts == [
        "cudnn"
    ]


def test_broken_signatures_and_lost_streams_cost_nothing(tmp_path):
    (tmp_path / "own.yaml").write_text("[")
    scene = NodeEvidence(
        "a", 1, [(0, tmp_path / "gone")], [raised(0, OOM)], signatures=[str(tmp_path / "own.yaml")]
    )
    assert examine(scene).cls == "cuda_oom"


def test_nodes_combine_causes_above_echoes(look):
    echo = look({0: ""}, raised(0, PEER, 1.0), event("fact", 0, name="half_precision"))
    cause = look({2: ""}, raised(2, OOM, 2.0), host="b")
    quiet, silent = look({}, exit_code=None), look({})
    answer = combine([quiet, silent, echo, cause])
    assert (answer.cls, answer.rank, answer.host) == ("cuda_oom", 2, "b")
    assert answer.facts == ["half_precision"] and PEER in answer.echoes
    assert combine([quiet]).cls == "none"


def stack(*frames):
    other = f'Thread 0x1 (most recent call first):\n  File "{SITE}/tqdm/_monitor.py", line 1 in run\n\n'
    lines = "".join(f'  File "{path}", line {line} in f\n' for path, line in frames)
    return f"{other}Current thread 0x2 (most recent call first):\n{lines}"


BACKWARD = stack((f"{SITE}/torch/autograd/graph.py", 1), ("/code/train.py", 20))
BARRIER = stack((f"{SITE}/torch/distributed/distributed_c10d.py", 1), ("/code/train.py", 30))
LOOP = stack(("/code/data.py", 5), ("/code/train.py", 10))
SYNC = stack(("/code/train.py", 22))


@pytest.mark.parametrize(
    ("stacks", "rank", "facts"),
    [
        ([BACKWARD, LOOP], 1, ["in_backward", "culprit"]),
        (["", BARRIER], 0, ["culprit"]),
        ([SYNC, SYNC, LOOP], 2, ["culprit"]),
        ([BACKWARD, BARRIER, BACKWARD], 1, ["in_backward", "culprit"]),
        ([BACKWARD, BARRIER], None, ["in_backward"]),
        ([BARRIER, BARRIER], None, []),
        ([LOOP], 0, []),
        ([], None, []),
    ],
)
def test_blame(stacks, rank, facts):
    answer = blame(dict(enumerate(stacks)))
    assert (answer.cls, answer.rank, answer.facts) == ("hang", rank, facts)


def test_blame_quotes_the_users_line(tmp_path):
    (tmp_path / "train.py").write_text("while True:\n    wait()\n")
    answer = blame({0: BARRIER, 1: stack(("/usr/lib/python3.11/queue.py", 1), (tmp_path / "train.py", 2))})
    assert answer.where == "train.py:2: wait()"
    assert [line.text for line in answer.evidence] == [
        "rank 1: train.py:2: wait()",
        "rank 0: train.py:30: in f",
    ]
