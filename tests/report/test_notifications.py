import json
import os
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from harness import wait_for
from ledgers import failed, fold, recovered

from launcher.cli.main import main
from launcher.policy.rules import Decision
from launcher.report import notifications, page
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import Ledger
from launcher.run.plan import Plan
from launcher.run.records import Began, Decided, Ended, Opened, Started


@pytest.fixture
def webhook(monkeypatch):
    """On loopback. `/ok` accepts, `/broken` returns 500, and `/silent` never answers."""
    pytest.importorskip("apprise")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    received, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            if self.path == "/silent":
                over.wait()
                return
            self.send_response(200 if self.path == "/ok" else 500)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}", received
        over.set()
        server.shutdown()


@pytest.fixture
def plan(tmp_path):
    return Plan("toy", str(tmp_path), str(tmp_path), ["train.py"], sys.executable)


def replay(reporter, records):
    for index, record in enumerate(records):
        reporter.record(record, fold(records[: index + 1]))


def events(records):
    found = (
        notifications.notable_event(record, fold(records[: index + 1]))
        for index, record in enumerate(records)
    )
    return [name for name, _ in filter(None, found)]


def test_only_what_needs_a_person_is_an_event():
    crashed = failed()[:4]
    assert events(recovered()) == ["numerics_changed", "succeeded"]
    assert events(failed()) == ["failed"]
    assert events([*crashed, Decided(Decision("wait_for_space", ""))]) == ["waiting_for_space"]
    assert events([*crashed, Began(2, {"static_graph": True}), Ended("cancelled", "", 130)]) == []


def test_a_webhook_receives_the_events_whatever_its_neighbours_do(plan, webhook, capfd, monkeypatch):
    monkeypatch.setattr(notifications, "PATIENCE", 200)
    url, received = webhook
    plan.notify = [f"{url}/silent?rto=0.5", f"{url}/broken", "nonsense://hush-hush", f"{url}/ok"]
    plan.env = {"HF_TOKEN": "correct-horse"}
    reporter = LiveReporter(plan)
    replay(reporter, failed(text="401 for correct-horse, @everyone"))
    reporter.close()
    [message] = [body for path, body in received if path == "/ok"]
    assert (message["title"], message["type"]) == ("toy: gave up", "failure")
    assert "user_error" in message["message"] and "401 for ***" in message["message"]
    assert "@everyone" not in message["message"]
    said = capfd.readouterr().err
    assert "was not accepted at the json URL" in said and "does not understand the nonsense URL" in said
    assert "hush-hush" not in said


def test_a_hook_receives_each_event_as_json(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(notifications, "PATIENCE", 200)
    plan.hook = ["sh", "-c", "cat >event-$$.json"]
    reporter = LiveReporter(plan)
    replay(reporter, recovered())
    reporter.close()
    got = sorted((json.loads(path.read_text()) for path in tmp_path.glob("event-*")), key=lambda e: e["time"])
    assert [(event["event"], event["state"]) for event in got] == [
        ("numerics_changed", "running"),
        ("succeeded", "succeeded"),
    ]
    assert got[0]["remedies"] == ["lr_scale:0.5"] and got[0]["run_dir"] == plan.run_dir


def test_a_hook_that_hangs_holds_up_no_record(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(notifications, "PATIENCE", 1000)
    os.mkfifo(tmp_path / "gate")
    plan.hook = ["cat", "gate"]
    reporter = LiveReporter(plan)
    replay(reporter, failed())
    (tmp_path / "gate").write_text("reached only if the records did not wait for the hook")
    reporter.close()
    assert plan.folder.report.exists()


def test_a_hook_that_hangs_is_ended_in_time(plan, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(notifications, "PATIENCE", 0.5)
    plan.hook = ["sh", "-c", "sleep 1000; :", str(tmp_path)]
    reporter = LiveReporter(plan)
    replay(reporter, failed())
    reporter.close()
    assert "was given up after 0.5 s" in capfd.readouterr().err
    wait_for(lambda: all(each.info["cmdline"] != plan.hook for each in psutil.process_iter(["cmdline"])))


def test_a_broken_report_is_a_warning(plan, capfd, monkeypatch):
    monkeypatch.setattr(page, "write_run", lambda status: 1 / 0)
    reporter = LiveReporter(plan)
    replay(reporter, recovered())
    reporter.close()
    said = capfd.readouterr().err
    assert "Warning: the report failed: ZeroDivisionError" in said and "Finished at step 100" in said


def lose(plan):
    """A run whose supervisor is gone: its pid names a process that began at another time."""
    plan.save()
    ledger = Ledger(plan.folder)
    ledger.write(Opened("toy", []))
    ledger.write(Started([socket.gethostname()], os.getpid(), 0.0))
    ledger.write(Began(len(ledger.run.attempts) + 1))


@pytest.mark.parametrize("verb", ["status", "report", "logs", "stop"])
def test_a_loss_is_notified_once_by_whatever_looks_first(plan, tmp_path, verb):
    plan.hook = ["sh", "-c", "cat >>events"]
    lose(plan)
    main([verb, plan.run_dir])
    (event,) = map(json.loads, (tmp_path / "events").read_text().splitlines())
    main(["status", plan.run_dir])

    assert (event["event"], event["state"]) == ("lost", "lost") and "is gone" in event["text"]
    assert len((tmp_path / "events").read_text().splitlines()) == 1


def test_each_loss_is_notified_and_a_failing_hook_is_a_warning(plan, capfd):
    plan.hook = ["false"]
    for _ in range(2):
        lose(plan)
        assert main(["status", "--json", plan.run_dir]) == 0
        out, err = capfd.readouterr()
        assert json.loads(out)["state"] == "lost"
        assert "the notification `lost` made the hook exit with status 1" in err


def test_looking_at_a_copy_runs_no_hook(plan, tmp_path, tmp_path_factory):
    plan.hook = ["touch", "called"]
    lose(plan)
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copies") / "run")

    assert main(["status", str(copy)]) == 0
    assert not (tmp_path / "called").exists()
