"""A trainer without torch: `scripted.py OUT NODE ACT+ACT…` performs the next act each time it starts.

The last act is repeated. `1=io` is `io` on node 1, while the others wait for it to be ended.
"""

import signal
import socket
import sys
import time
from pathlib import Path

out, node, script = sys.argv[1:]
acts = script.split("+")
Path(out).mkdir(parents=True, exist_ok=True)
starts = Path(out, f"starts-{node}")
earlier = len(starts.read_text().splitlines()) if starts.exists() else 0
where, _, act = acts[min(earlier, len(acts) - 1)].rpartition("=")
if where not in ("", node):
    act = "wait"


def leave(number, frame):
    Path(out, f"signal-{node}").write_text(signal.Signals(number).name)
    if act != "linger":
        sys.exit(0)  # unfinished, as Lightning does


for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, leave)
with starts.open("a") as file:
    print(socket.gethostname(), file=file)
print(f"node {node} performs {act}")
while where and len(list(Path(out).glob("starts-*"))) < 2:  # or the other would repeat this act
    time.sleep(0.05)

if act == "io":
    raise OSError(5, "Input/output error", "/data/shard-0007.tar")
if act == "bug":
    print({"image": 0}["label"])
if act == "ecc":  # a stand-in message: there is no GPU here
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
if act == "eat":
    meal = b"x" * 450 * 2**20
while act in ("wait", "linger") and not Path(out, "go").exists():
    time.sleep(0.05)
