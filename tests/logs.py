"""Pieces of logs, in the shapes that Python and the launchers print."""

import io

from launcher.diagnosis import catalogue, log_files

SITE = "/env/lib/python3.11/site-packages"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4000"
WATCHDOG = "[E ProcessGroupNCCL.cpp:563] [Rank 2] Watchdog caught collective operation timeout: WorkNCCL()\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
BANNER = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"


def diagnose(log, signatures=()):
    data = log.encode() if isinstance(log, str) else log
    return log_files.diagnose_stream(io.BufferedReader(io.BytesIO(data)), catalogue.load(signatures))


def traceback(error, *inner, caught=False):
    """`inner` holds further (path, function, source) frames."""
    frames = [("/code/train.py", "<module>", "main()"), ("/code/train.py", "main", "step(batch)"), *inner]
    lines = [
        f'  File "{path}", line {10 + at}, in {name}\n    {source}\n'
        for at, (path, name, source) in enumerate(frames)
    ]
    return f"Traceback (most recent call last):\n{''.join(lines[caught:])}{error}\n"


def steps(start, stop, loss="0.5"):
    return "".join(f"step {step} loss {loss}\n" for step in range(start, stop))


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def of_rank(rank, text):
    return prefixed(f"[rank{rank}]: ", text)


def slurm(reason="", job=7):
    return f"slurmstepd: error: *** JOB {job} ON node3 CANCELLED AT 2025-01-02T03:04:05 {reason}***\n"


def torchrun_report(rank, code=1, local=None):
    local = rank if local is None else local
    return (
        f"E0102 03:04:05.000000 9 api.py:869] failed (exitcode: {code}) local_rank: {local} (pid: 11)\n"
        "Traceback (most recent call last):\n"
        '  File "/env/bin/torchrun", line 8, in <module>\n    sys.exit(main())\n'
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
        "=====\ntrain.py FAILED\n-----\nRoot Cause (first observed failure):\n[0]:\n"
        f"  host      : node3\n  rank      : {rank} (local_rank: {local})\n  exitcode  : {code} (pid: 11)\n"
    )
