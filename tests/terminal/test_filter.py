"""What of a node's logs is shown as it comes, and what is said of the rest in the end."""

import math

import pytest

from launcher.diagnosis.result import Tier
from launcher.shared.events import ExceptionRaised
from launcher.supervisor.echo.output_filter import PATIENCE, Chunk, OutputFilter
from launcher.supervisor.echo.printouts import Printout, closing
from launcher.supervisor.multinode import protocol
from launcher.supervisor.node.interface import Outcome

HEADER = "Traceback (most recent call last):\n"
ELASTIC = "torch.distributed.elastic.multiprocessing"
TABLE = f"""{HEADER}  File "/env/bin/torchrun", line 8, in <module>
    sys.exit(main())
{ELASTIC}.errors.ChildFailedError: \n==========
train.py FAILED
----------
  exitcode  : -11 (pid: 7)  (SIGSEGV)
==========
"""
SIGNALLED = (
    f'{HEADER}  File "api.py", line 8, in f\n{ELASTIC}.api.SignalException: Process 7 got signal: 15\n'
)
BANNER = ["", "*" * 41, "Setting OMP_NUM_THREADS environment variable for each process to be 1", "*" * 41]
ENDING = [
    "Sending process 8 closing signal SIGTERM",
    "Received 15 death signal, shutting down workers",
    "failed (exitcode: -11) local_rank: 0 (pid: 7) of binary: /env/bin/python",
]
PEER = "RuntimeError: Connection closed by peer"


def traceback(error, line=3):
    return f'{HEADER}  File "train.py", line {line}, in <module>\n    step()\n{error}\n'


def prefixed(rank, text):
    return "".join(f"[rank{rank}]: {line}\n" if line else "\n" for line in text.splitlines())


class Node:
    def __init__(self, shows_first=True):
        self.errors = {}
        self.filter = OutputFilter(self.errors.get, lambda error: "by peer" in error.traceback, shows_first)

    def prints(self, rank, text, kind="err", now=0.0):
        self.filter.add(Chunk(rank, kind, text.encode(), now))
        return self.shown(now)

    def shown(self, now):
        return b"".join(chunk.data for chunk in self.filter.ready(now)).decode()

    def fails(self, rank, error, line=3, printed=None):
        self.errors[rank] = ExceptionRaised(error.partition(":")[0], "", traceback(error, line), fatal=True)
        return self.prints(rank, printed or prefixed(rank, traceback(error, line)))


def said(*nodes, diagnosed=Tier.CAUSE):
    printouts = [each for node in nodes for each in node.filter.printouts]
    return [each.text if isinstance(each, Printout) else each for each in closing(printouts, diagnosed)]


@pytest.mark.parametrize(
    "record",
    [
        "W0102 15:22:39.179000 12725 torch/distributed/run.py:874] ",
        "[2024-01-02 15:22:39,179] torch.distributed.run: [WARNING] ",
        "WARNING:torch.distributed.run:",
        "",
    ],
)
def test_torchruns_routine_is_left_out_in_each_of_its_formats(record):
    noise = "".join(f"{record}{line}\n" for line in BANNER + ENDING)
    assert Node().prints(None, f"before\n{noise}between\n{TABLE}{SIGNALLED}after") == "before\nbetween\nafter"


def test_a_report_that_comes_line_by_line_is_left_out_too():
    node = Node()
    assert "".join(node.prints(None, line) for line in [*TABLE.splitlines(True), "after\n"]) == "after\n"


@pytest.mark.parametrize(
    "text",
    [
        traceback("torch.distributed.DistNetworkError: The server socket has failed to listen"),
        "torchrun: error: argument --tee: expected one argument\n",
        "W0102 15:22:39.1 7 api.py:1] Unable to shutdown process 8 via 15, forcefully exiting via 9\n",
        "OMP_NUM_THREADS is 4\n\r 50%|",
    ],
)
def test_all_else_in_a_nodes_log_is_shown_at_once(text):
    assert Node().prints(None, text) == text


def test_a_report_that_breaks_off_is_shown():
    node = Node()
    assert node.prints(None, TABLE[:-11]) + node.shown(math.inf) == TABLE[:-11]


def test_torchruns_report_is_shown_in_the_end_if_nothing_else_explains():
    node, recorded = Node(), Node()
    node.prints(None, TABLE)
    assert (said(node, diagnosed=None), said(node)) == ([TABLE], [])
    node.fails(0, "KeyError: 1")
    assert said(node, diagnosed=None) == []
    recorded.prints(None, table := TABLE.replace("  exitcode", f"  traceback : {HEADER}  exitcode"))
    assert said(recorded) == [table]


def test_tracebacks_that_the_script_caught_pass_whole_and_nothing_overtakes_them():
    node, caught = Node(), traceback("OSError: retrying")
    shown = node.prints(0, f"a\n{caught}") + node.prints(0, "b\n", "out") + node.prints(1, caught)
    assert shown + node.shown(PATIENCE + 1) == f"a\n{caught}b\n{caught}"
    assert said(node, diagnosed=None) == []


def test_only_the_fatal_traceback_is_cut_from_what_surrounds_it():
    node, error = Node(), "ValueError: two\n\nlines"
    before, after = traceback("OSError: retrying") + "\r 50%|", "  indented\nsaved\n"
    text = before + traceback(error) + after
    assert [node.fails(rank, error, printed=text) for rank in (0, 1)] == [text, before + after]


@pytest.mark.parametrize(
    "printed",
    [
        f"Error executing job with overrides: []\n{traceback('NameError: x')}\n"
        "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
        traceback("NameError: x. Did you mean: 'y'?"),
        '  File "train.py", line 1\n    x\n    ^\nNameError: x\n',
    ],
)
def test_a_traceback_may_be_printed_otherwise_than_the_probe_saw_it(printed):
    node = Node()
    assert [node.fails(rank, "NameError: x", printed=printed) for rank in (0, 1)] == [printed, ""]


def test_a_traceback_waits_for_the_probes_word_that_it_was_fatal():
    node = Node()
    node.fails(0, "KeyError: 1")
    assert node.prints(1, traceback("KeyError: 1")) == ""
    node.errors[1] = node.errors[0]
    assert node.shown(math.inf) == ""


def test_the_same_error_is_shown_once_over_all_nodes_and_each_other_one_too():
    first, second = Node(), Node(shows_first=False)
    assert [bool(first.fails(rank, "KeyError: 1")) for rank in (1, 0, 2)] == [True, False, False]
    assert first.fails(3, "OSError: full") == prefixed(3, traceback("OSError: full"))
    errors = {4: ["KeyError: 2"], 5: ["KeyError: 1"], 6: ["KeyError: 1", 9], 7: [PEER]}
    assert [second.fails(rank, *error) for rank, error in errors.items()] == [""] * 4
    sent = protocol.encode(protocol.Ended(Outcome(printouts=second.filter.printouts)))
    second.filter.printouts = protocol.decode(sent).outcome.printouts
    assert said(first, second) == [
        prefixed(6, traceback("KeyError: 1", 9)),
        "4 ranks (0-2, 5) raised the same KeyError, which is shown once.",
        "Rank 4, at the same place as rank 1: KeyError: 2",
        "Rank 7 lost the connection to a peer, which the logs show.",
    ]


def test_a_lost_connection_is_shown_only_if_no_cause_is_known():
    node = Node()
    assert node.fails(0, PEER) + node.fails(1, PEER) == ""
    assert said(node, diagnosed=Tier.SYMPTOM) == [
        "Ranks 0-1 lost the connection to a peer, which the logs show."
    ]
    assert said(node, diagnosed=Tier.ECHO)[0] == prefixed(0, traceback(PEER))


def test_ctrl_c_is_one_error_wherever_it_finds_the_ranks():
    node = Node()
    assert [bool(node.fails(rank, "KeyboardInterrupt", line=rank)) for rank in (0, 1)] == [True, False]
