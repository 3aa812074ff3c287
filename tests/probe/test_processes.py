"""Which process is a rank, and how its end is recorded. These scripts start cold and need no torch."""

import ast
import json
import signal
import subprocess

import pytest
from harness import wait_for
from probe.bench import BOOT, PYTHON, Attempt, environment

from launcher.shared.variables import STACK_SIGNAL

RANK = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}


@pytest.fixture
def script(tmp_path):
    return lambda source: Attempt(tmp_path, source, prelude="import os, signal, subprocess, sys, time\n")


def test_a_rank_has_its_own_streams_and_its_helpers_claim_nothing(script):
    attempt = script("""
        print("out"), print("err", file=sys.stderr)
        subprocess.run([sys.executable, "-c", "print('helper'); raise SystemExit(1)"])
        if os.fork() == 0:
            raise KeyError("in a fork")
        os.wait()
    """).run(**RANK)
    assert attempt.folder.rank(3, "out").read_text() == "out\nhelper\n"
    assert attempt.folder.rank(3, "err").read_text().startswith("err\n")
    assert attempt.folder.node(0, "out").read_text() == ""
    events = [json.loads(line) for line in attempt.folder.rank(3, "events").read_text().splitlines()]
    assert [(event["kind"], event["rank"]) for event in events] == [("start", 3), ("exit", 3)]
    assert (events[0]["world"], events[1]["finite"]) == (4, None)


def test_output_that_the_user_redirects_stays_redirected(script):
    attempt = script("print('mine')")
    env = environment(**attempt.env, **RANK)
    attempt.folder.node(0, "out").touch()
    assert subprocess.check_output([PYTHON, attempt.script], env=env) == b"mine\n"


def test_a_helper_loads_next_to_nothing_and_the_sites_own_hook_runs(script, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'ran'")
    attempt = script("""
        import sitecustomize
        print(sitecustomize.MARK, *sorted(name for name in sys.modules if name.startswith("_launcher.")))
    """).run(PYTHONPATH=f"{BOOT}:{tmp_path / 'site'}")
    assert attempt.folder.node(0, "out").read_text() == "ran _launcher.probe _launcher.probe.imports\n"
    assert list(attempt.folder.path.glob("rank-*")) == []


@pytest.mark.parametrize(
    ("source", "code", "kind"),
    [
        ("{}['label']", 1, "KeyError"),
        ("sys.excepthook = lambda *error: None\n{}['label']", 1, "KeyError"),
        ("try:\n    {}['label']\nexcept KeyError:\n    sys.exit(2)", 2, "KeyError"),
        ("sys.exit('no label')", 1, "SystemExit"),
        ("os._exit(4)  # label", 4, "SystemExit"),
    ],
)
def test_a_failure_is_recorded_with_the_users_line(script, source, code, kind):
    attempt = script(source).run(**RANK)
    (fatal,) = (event for event in attempt.events("exception", 3) if event["fatal"])
    assert (attempt.codes, fatal["type"], attempt.events("exit", 3)) == ([code], kind, [])
    assert str(attempt.script) in fatal["traceback"] and "label" in fatal["traceback"]


def test_an_exit_that_the_script_catches_is_not_fatal(script):
    attempt = script("try:\n    sys.exit(1)\nexcept SystemExit:\n    sys.exit(0)").run(**RANK)
    assert [event["fatal"] for event in attempt.events("exception", 3)] == [False]
    assert len(attempt.events("exit", 3)) == 1


@pytest.mark.parametrize("failure", ["1 / 0", "sys.exit(1)"])
def test_a_rank_that_hangs_on_its_way_out_has_failed_and_shows_its_stack(script, failure):
    attempt = script(f"""
        import threading
        def stuck():
            time.sleep(1000)
        threading.Thread(target=stuck).start()
        {failure}
    """)
    process = attempt.start(**RANK)

    def shows_its_stack():
        process.send_signal(STACK_SIGNAL)
        return "in stuck" in attempt.folder.rank(3, "stack").read_text()

    try:
        wait_for(lambda: any(event["fatal"] for event in attempt.events("exception", 3)))
        wait_for(shows_its_stack)
    finally:
        process.kill()
        process.wait()


def test_signals_that_the_script_handles_are_recorded(script):
    attempt = script("""
        def leave(number, frame):
            sys.exit(0)
        assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
        assert signal.signal(signal.SIGTERM, leave) is signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) is signal.signal(signal.SIGTERM, leave) is leave
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1000)
    """).run(**RANK)
    assert attempt.codes == [0], attempt.stderr
    assert [event["number"] for event in attempt.events("signal", 3)] == [signal.SIGTERM]


def test_events_wait_until_the_disk_takes_them(script):
    """A limit on the size of files fails a write as a full disk does."""
    attempt = script("""
        import resource
        from _launcher.probe.install import probe
        from _launcher.shared.events import CheckpointSaved
        saved = CheckpointSaved("last.pt", step=1)
        saved.loss = float("nan")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        size = probe.folder.rank(3, "events").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 9, limits[1]))
        probe.emit(saved)
        assert probe.folder.rank(3, "events").stat().st_size == size + 9
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    """).run(**RANK)
    assert attempt.codes == [0], attempt.stderr
    assert [event["loss"] for event in attempt.events("saved", 3)] == [None]


def test_a_missing_attempt_folder_does_not_fail_the_script(script, tmp_path):
    attempt = script("print('trained')").run(**RANK, LAUNCHER_ATTEMPT=str(tmp_path / "gone"))
    assert (attempt.codes, attempt.folder.node(0, "out").read_text()) == ([0], "trained\n")


@pytest.mark.parametrize(("version", "starts"), [((3, 7), False), ((3, 8), True)])
def test_a_python_that_is_too_old_is_left_alone(version, starts):
    """A changed `version_info` stands in for that Python, and the parser for its grammar."""
    ast.parse((BOOT / "sitecustomize.py").read_text(), feature_version=(3, 4))
    code = (
        f"import sys; sys.version_info = {version}; import sitecustomize; print('_launcher' in sys.modules)"
    )
    ended = subprocess.run([PYTHON, "-S", "-c", code], env=environment(), capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == (f"{starts}\n", "")
