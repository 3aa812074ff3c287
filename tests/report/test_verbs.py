"""The verbs on real runs of a trainer that needs no torch."""

import json
import stat
import sys

from harness import wait_for

TRAINER = """
import os, pathlib, sys, time
print("training", *sys.argv[1:], flush=True)
if "bug" in sys.argv and not os.path.exists("fixed"):
    raise ValueError(" ".join(["cannot log in with", os.environ.get("HUB_TOKEN", ""), *sys.argv[1:]]))
if "wait" in sys.argv:
    pathlib.Path("waiting").touch()
    while not os.path.exists("go"):
        time.sleep(0.05)
print("done with", os.environ.get("COLOUR"))
"""


def trainer(launch, *arguments):
    (launch.cwd / "train.py").write_text(TRAINER)
    return [sys.executable, "train.py", *arguments]


def states(launch):
    return [json.loads(line)["state"] for line in launch("status", "--json", "run", check=0).out.splitlines()]


def test_a_sweep_is_stopped_whole_and_resumes_what_did_not_finish(launch):
    command = trainer(launch, "{mode}")
    sweep = launch.start("-m", "+vars.mode=fine,bug,wait,later", command=command)
    wait_for((launch.cwd / "waiting").exists)
    assert states(launch) == ["succeeded", "failed", "running", "pending"]
    launch("stop", "run", check=0)
    assert sweep.wait() == 143
    assert states(launch) == ["succeeded", "failed", "cancelled", "cancelled"]

    (launch.cwd / "fixed").touch()
    (launch.cwd / "go").touch()
    resumed = launch("resume", "run", "+env.COLOUR=blue", check=0)
    assert resumed.out.count("done with blue") == 3 and "training fine" not in resumed.out
    assert "4 runs: 4 succeeded" in (launch.run_dir / "report.html").read_text()


def test_logs_follow_a_run_to_its_end(launch):
    run = launch.start("detach=true", command=trainer(launch, "wait"))
    assert run.wait() == 0
    follower = launch.start("logs", "--follow", "run")
    wait_for(lambda: "training wait" in launch.log.read_text())
    assert launch("resume", "run").code == 2
    (launch.cwd / "go").touch()
    assert follower.wait() == 0
    assert launch.log.read_text().count("done with None") == 1
    wait_for(lambda: not launch.processes())


def test_tokens_stay_out_of_all_that_others_can_read(launch):
    secrets = ["from-the-environment", "from-the-arguments", "from-the-url"]
    launch.env["HUB_TOKEN"] = secrets[0]
    command = trainer(launch, "bug", "--api-key", secrets[1])
    overrides = [f"notify=[unheard-of://{secrets[2]}]", "hook=[tee,event.json]"]
    result = launch.train(*overrides, command=command, check=1)
    del launch.env["HUB_TOKEN"]
    launch("report", "run", check=0)

    def open_to_others(path):
        within = [path, *(parent for parent in path.parents if parent.is_relative_to(launch.run_dir))]
        return path.is_file() and all(each.stat().st_mode & stat.S_IROTH for each in within)

    files = {*filter(open_to_others, launch.run_dir.rglob("*")), launch.run_dir / "report.html"}
    texts = [path.read_text(errors="replace") for path in (*files, launch.cwd / "event.json")]
    texts += [line for line in result.err.splitlines() if line.startswith("[launch]")]
    texts.append(status := launch("status", "run", check=0).out)
    assert "cannot log in with *** bug --api-key ***" in status
    assert [(secret, text) for secret in secrets for text in texts if secret in text] == []
