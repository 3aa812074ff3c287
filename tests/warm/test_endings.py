"""A fork of a server that holds the real torch ends as a fresh interpreter does."""

import gzip
import signal
import sys

from harness import wait_for

from launcher.supervisor.node.process_tree import send

# Only the first attempt imports torch, which keeps the cold runs that serve for comparison cheap.
SCRIPT = """
import atexit, ctypes, gzip, os, signal, sys, threading, time
how = sys.argv[1]
if how == "teach":
    import torch
    sys.exit()
plain, packed = open("plain.txt", "w"), gzip.open("packed.gz", "wt")
plain.write(how), packed.write(how)
atexit.register(print, "exit handler")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
def fail(): raise ValueError("no good")
def wait():
    print("waiting")
    while True: time.sleep(0.05)
exec(how)
"""

ENDINGS = {
    "pass": 0,
    "sys.exit(3)": 3,
    "sys.exit(256)": 0,
    "sys.exit('why')": 1,
    "fail()": 1,
    "sys.excepthook = lambda *error: print(error[1]); fail()": 1,
    "raise KeyboardInterrupt": -signal.SIGINT,
    "os._exit(5)": 5,
    "os.kill(os.getpid(), 9)": -signal.SIGKILL,
    "os.kill(os.getpid(), 15)": -signal.SIGTERM,
}


def test_endings_and_signals(attempts):
    job = attempts([sys.executable, "train.py"])
    job.write("train.py", SCRIPT)
    assert job.run("teach").code == 0

    for how, code in ENDINGS.items():
        warm = job.run(how)
        assert (warm.why_cold, warm.code) == (None, code), how
        if not how.startswith("os."):
            assert warm.out.endswith("thread\nexit handler\n"), how
        if code in (1, 3):
            assert (job.folder / "plain.txt").read_text() == how
            assert gzip.decompress((job.folder / "packed.gz").read_bytes()).decode() == how
        if how == "fail()":  # before its first step, and with torchrun preloaded
            assert '"exception"' in job.attempt.rank(0, "events").read_text()
        job.plan.warm = False
        cold = job.run(how)
        job.plan.warm = True
        assert (cold.why_cold, cold.code, cold.out, cold.err) == ("warm=false", code, warm.out, warm.err)

    job.start("signal.signal(signal.SIGUSR1, lambda *_: sys.exit(10)); wait()")
    wait_for(lambda: "waiting" in job.printed("out"))
    send(job.tree.processes(), signal.SIGUSR1)
    ended = job.finish()
    assert (ended.why_cold, ended.code) == (None, 10)
