"""The leader and its followers over real connections, with a stand-in for each machine."""

import math
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from queue import SimpleQueue

import msgspec
import pytest
from harness import wait_for

from launcher.checkpoints.schema import Checkpoint
from launcher.command.attempt_spec import AttemptSpec
from launcher.diagnosis.result import Diagnosis
from launcher.shared.events import LoneSave
from launcher.shared.positions import Collective, Position
from launcher.supervisor.multinode import protocol, remote_node
from launcher.supervisor.multinode.discovery import Discovery, LeaderAddress
from launcher.supervisor.multinode.follower import follow
from launcher.supervisor.multinode.link import Link
from launcher.supervisor.node.interface import Answers, Health, NodeState, Outcome
from launcher.supervisor.wakeup import Wakeup

LOOPBACK = "127.0.0.1"
LONG = 200
ORDERS = AttemptSpec(1, "first", 29500, {"fp32": True, "lr_scale": 0.5}, Checkpoint("a", 5, "/out/last.pt"))


def position(rank):
    pending = Collective("nccl", "0", 9, "all_reduce", [[20]], is_pending=True)
    return Position(rank, stack=[("train.py", 84, "main")], collectives=[pending])


class Machine:
    def __init__(self, node):
        self.node, self.wakeup, self.calls, self.now = node, Wakeup(), [], NodeState()

    def start(self, spec):
        self.calls.append(spec)
        self.now = NodeState()

    def signal(self, number):
        self.calls.append(number)

    def poll(self):
        return self.now

    def ask_positions(self, request, is_urgent):
        self.calls.append("ask")
        self.now = NodeState(answers=Answers(request, [position(self.node)]))

    def check_health(self, check):
        self.check = check

    def health(self):
        return Health(f"{self.check} {self.node}")

    def end(self):
        self.calls.append("end")

    def outcome(self):
        return Outcome(self.now.exit_code, Diagnosis("nan_loss", rank=self.node))

    def fail(self):
        self.now = NodeState(exit_code=1, failing=True)
        self.wakeup.set()

    def serve(self, discovery):
        with closing(discovery.join(self.node, [])) as self.link:
            return follow(self.link, self, self.wakeup)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def discovery(tmp_path):
    return Discovery(tmp_path / "secret.json", silence=LONG)


def gather(discovery, count, wakeup):
    hosts = [f"node{node}" for node in range(1, count + 1)]
    return remote_node.connect_all(
        hosts, discovery.host(LOOPBACK, count, wakeup.signals, interface=LOOPBACK), wakeup
    )


class Crew:
    def __init__(self, pool, discovery):
        self.wakeup, self.machines = Wakeup(), [Machine(1), Machine(2)]
        self.dismissed = [pool.submit(machine.serve, discovery) for machine in reversed(self.machines)]
        self.nodes = gather(discovery, 2, self.wakeup)


@pytest.fixture
def crew(pool, discovery):
    crew = Crew(pool, discovery)
    yield crew
    remote_node.dismiss(crew.nodes)


def connected():
    with socket.create_server((LOOPBACK, 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def test_an_attempt_from_start_to_outcome_and_the_next_starts_clean(crew):
    for node in crew.nodes:
        node.start(ORDERS)
        node.signal(signal.SIGUSR1)
        node.ask_positions(7, is_urgent=False)
        node.check_health("site")
    assert [node.health().fault for node in crew.nodes] == ["site 1", "site 2"]
    wait_for(lambda: all(node.poll().answers for node in crew.nodes))
    answers = [asdict(node.poll().answers) for node in crew.nodes]
    assert answers == [asdict(Answers(7, [position(n)])) for n in (1, 2)]
    crew.machines[1].fail()
    wait_for(lambda: crew.nodes[1].poll().failing)
    for node in crew.nodes:
        node.end()

    assert [(node.outcome().exit_code, node.outcome().diagnosis.rank) for node in crew.nodes] == [
        (None, 1),
        (1, 2),
    ]
    assert crew.machines[0].calls == [ORDERS, signal.SIGUSR1, "ask", "end"]
    crew.nodes[1].start(ORDERS)
    assert crew.nodes[1].poll() == NodeState()
    remote_node.dismiss(crew.nodes)
    assert [done.result() for done in crew.dismissed] == [True, True]


def test_a_followers_signal_is_the_leaders_to_judge_and_comes_before_the_failure(crew):
    machine, node = crew.machines[0], crew.nodes[0]
    node.start(ORDERS)
    wait_for(lambda: machine.calls)
    machine.wakeup.signals.append(signal.SIGTERM)
    machine.fail()
    wait_for(lambda: node.poll().failing)

    assert crew.wakeup.signals == [signal.SIGTERM]
    assert machine.calls == [ORDERS]


def test_a_follower_that_dies_is_lost_and_holds_nobody_up(crew):
    crew.nodes[0].start(ORDERS)
    wait_for(lambda: crew.machines[0].calls)
    crew.machines[0].link.close()
    wait_for(lambda: crew.nodes[0].poll().lost)

    assert crew.nodes[0].outcome() == Outcome()
    assert not crew.nodes[1].poll().lost


def test_a_follower_that_never_comes_is_lost(discovery):
    discovery.patience = 0.2
    (node,) = gather(discovery, 1, Wakeup())

    assert (node.host, node.poll().lost) == ("node1", True)


def test_a_follower_stops_when_the_leader_falls_silent(pool):
    ours, theirs = connected()
    greeting = pool.submit(Link, theirs, b"secret", 0, LONG)  # it never listens, so it sends no heartbeats
    link = Link(ours, b"secret", 1, LONG)
    link._silence = 1

    with closing(greeting.result()):
        assert follow(link, Machine(1), Wakeup()) is False


def test_an_idle_link_sends_heartbeats(pool):
    ours, theirs = connected()
    greeting = pool.submit(Link, theirs, b"secret", 0, LONG)
    with closing(Link(ours, b"secret", 1, LONG)) as link, closing(greeting.result()):
        link.listen(SimpleQueue().put)
        assert b"Alive" in wait_for(lambda: theirs.settimeout(LONG) or theirs.recv(4096))


def test_only_those_who_know_the_secret_join(pool, discovery):
    gathering = pool.submit(gather, discovery, 1, Wakeup())
    wait_for(discovery.file.exists)
    assert stat.S_IMODE(discovery.file.stat().st_mode) == 0o600
    address = (LOOPBACK, msgspec.json.decode(discovery.file.read_bytes(), type=LeaderAddress).port)

    with socket.create_connection(address), socket.create_connection(address) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n" * 8)
        with pytest.raises(ConnectionError):
            Link(socket.create_connection(address), b"another run's secret", 1, LONG)
        assert not gathering.done()
        dismissed = pool.submit(Machine(1).serve, discovery)
        remote_node.dismiss(gathering.result())

    assert dismissed.result() is True
    assert not discovery.file.exists()


def test_a_message_that_was_not_signed_ends_the_link(pool):
    ours, theirs = connected()
    greeting = pool.submit(Link, theirs, b"secret", 0, LONG)
    heard = SimpleQueue()
    Link(ours, b"secret", 1, LONG).listen(heard.put)
    with closing(greeting.result()):
        data = protocol.encode(protocol.Start(ORDERS))
        theirs.sendall(len(data).to_bytes(4, "big") + bytes(32) + data)
        assert heard.get(timeout=LONG) is None


def test_odd_file_names_and_numbers_cross_the_wire():
    outcome = Outcome(
        events=[LoneSave("caf\udce9.pt", step=1, weights=[math.inf])],
        diagnosis=Diagnosis("io_error", "\udce9"),
    )

    assert protocol.decode(protocol.encode(protocol.Ended(outcome))).outcome == outcome
