"""An attempt's streams, events and exit status together; and several nodes."""

import pytest
from logs import OOM, PEER, slurm, steps, torchrun_report, traceback

from launcher.diagnosis.live import NodeEvidence, combine, examine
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


def test_a_kill_beats_an_error_in_a_thread_of_a_lone_process(look):
    thread = (
        "Exception in thread Thread-6 (plot):\nTraceback (most recent call last):\n"
        '  File "/usr/lib/python3.11/threading.py", line 1045, in _bootstrap_inner\n    self.run()\n'
        f'  File "/project/plots.py", line 8, in plot\n    draw(row["label"])\n{BUG}\n'
    )
    assert look({None: thread}, event("start", 0), exit_code=-9).cls == "killed"


@pytest.mark.parametrize(
    ("died", "wanted"), [([1], ("killed", 1)), ([0, 1], ("network", None)), ([], ("network", None))]
)
def test_a_rank_that_died_in_silence_is_named_if_it_was_the_first(look, died, wanted):
    answer = look({0: traceback(PEER), 1: ""}, raised(0, PEER), died=died)
    assert (answer.cls, answer.rank) == wanted


def test_lightnings_child_is_known_by_its_pid(look):
    line = "[rank: 1] Child process with PID 7 terminated with code -9. Forcefully terminating all other\n"
    answer = look({2: line, 3: ""}, event("start", 3, pid=7), raised(2, PEER), exit_code=-9)
    assert (answer.cls, answer.rank) == ("killed", 3)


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
