"""Causes against echoes, caught against fatal, and the last run against earlier ones."""

import pytest
from logs import (
    BANNER,
    DURING,
    OOM,
    PEER,
    SITE,
    WATCHDOG,
    diagnose,
    of_rank,
    prefixed,
    slurm,
    steps,
    torchrun_report,
    traceback,
)

BUG = "KeyError: 'label'"
TIME_LIMIT = slurm("DUE TO TIME LIMIT ")
INDEX_ASSERT = (
    "Indexing.cu:1: f: block: [0,0,0], thread: [1,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
)


def wrapped(where, error, *inner):
    kind = error.partition(":")[0]
    return (
        traceback(f"{kind}: Caught {kind} in {where}.") + "Original " + traceback(error, *inner, caught=True)
    )


def carried(carrier, error):
    return traceback(carrier, (f"{SITE}/torch/_dynamo/output_graph.py", "compile", "raise e")) + error


def timed_out(*ranks, number=7):
    line = "[Rank {}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={}, OpType=BROADCAST)\n"
    return "".join(line.format(rank, number) for rank in ranks)


COMPILER = "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:"
ODD = "RuntimeError: the pool is in a bad state"
FULL = "OSError: [Errno 28] No space left on device"
SPAWNED = 'Traceback (most recent call last):\n  File "<string>", line 1, in <module>\n'

CASES = {
    "a cause long before the time-out": (traceback(OOM) + steps(0, 1800) + WATCHDOG, "cuda_oom"),
    "an echo before its cause": (of_rank(0, traceback(PEER)) + of_rank(1, traceback(BUG)), "user_error"),
    "an echo alone": (traceback(PEER), "network"),
    "an echo of a kill": (traceback(PEER) + torchrun_report(1, -9), "killed"),
    "an abort after a time-out": (WATCHDOG + torchrun_report(2, -6), "hang"),
    "cuBLAS after an index assert": (
        INDEX_ASSERT + traceback("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"),
        "index_out_of_range",
    ),
    "an innocent replica": (wrapped("replica 1 on device 1", BUG), "user_error"),
    "an innocent loader": (wrapped("DataLoader worker process 0", "MemoryError: big"), "host_oom"),
    "a bad sample": (wrapped("DataLoader worker process 0", "ValueError: empty crop"), "data_error"),
    "a bug in a loader": (wrapped("DataLoader worker process 0", "NameError: name 'x'"), "user_error"),
    "a failure while tearing down": (traceback(OOM, caught=True) + DURING + traceback(BUG), "cuda_oom"),
    "an echo while tearing down": (traceback(BUG, caught=True) + DURING + traceback(PEER), "user_error"),
    "a failure inside a fallback": (
        traceback("ImportError: x", caught=True) + DURING + traceback(OOM),
        "cuda_oom",
    ),
    "a message on the next line": (traceback("RuntimeError: \nCUDA out of memory."), "cuda_oom"),
    "a message in source code": (traceback(BUG, ("a.py", "f", 'x["CUDA out of memory"]')), "user_error"),
    "a verdict glued to a bar": (" 40%|████  | 4/10 [00:01<00:02]" + TIME_LIMIT, "time_limit"),
    "progress after a verdict": (TIME_LIMIT + steps(0, 100), "time_limit"),
    "teardown after a verdict": (slurm() + traceback("ValueError: closed file"), "cancelled"),
    "a signal from the scheduler": (
        traceback("SignalException: Process 9 got signal: 15") + TIME_LIMIT,
        "time_limit",
    ),
    "cancelled long after a crash": (traceback(OOM) + slurm(), "cuda_oom"),
    "the time limit after a hang": (WATCHDOG + TIME_LIMIT, "hang"),
    "srun cancels what is left": (
        "srun: error: node3: task 1: Exited with exit code 1\n" + slurm(),
        "unknown",
    ),
    "a kill that SLURM explains": (
        torchrun_report(0, -9) + "slurmstepd: Detected 1 oom_kill event\n",
        "host_oom",
    ),
    "done after a failure": (steps(0, 5) + traceback(BUG) + "Training finished\nDone.\n", "user_error"),
    "a later run with a banner": (BANNER + traceback(OOM) + BANNER + traceback(BUG), "user_error"),
    "a later run that is healthy": (traceback(OOM) + torchrun_report(0) + BANNER + steps(0, 5), "none"),
    "a later run that has only begun": (traceback(OOM) + torchrun_report(0) + BANNER, "cuda_oom"),
    "a later run after a report": (traceback(OOM) + torchrun_report(0) + traceback(BUG), "user_error"),
    "later runs with no launcher": (
        of_rank(0, traceback(BUG)) + torchrun_report(0) + traceback("ImportError: x") + traceback(BUG),
        "user_error",
    ),
    "a later job": (slurm("DUE TO PREEMPTION ", job=1) + slurm(job=2), "cancelled"),
    "caught errors among progress": (traceback(OOM, caught=True) + steps(0, 5), "none"),
    "a caught error that recurs": (
        traceback(BUG, caught=True) + steps(0, 5) + traceback(BUG, caught=True),
        "none",
    ),
    "a caught error, then a kill": (traceback(OOM, caught=True) + steps(0, 5) + "Killed\n", "killed"),
    "an optional import, then a hang": (traceback("ImportError: apex", caught=True) + WATCHDOG, "hang"),
    "an ignored exception": ("Exception ignored in: <function f>\n" + traceback(BUG, caught=True), "none"),
    "a warning": (steps(0, 3) + "WARNING: CUDA out of memory, skipping the batch\n", "none"),
    "a plug-in that NCCL lacks": ("NCCL INFO libnccl-net.so: cannot open shared object file\n", "none"),
    "overflows and nan metrics": (
        steps(0, 5) + "OVERFLOW! Skipping step.\ncar nan nan\nval_loss: nan\n",
        "none",
    ),
    "an infinite running mean": (steps(0, 9, "6.7 (inf)"), "none"),
    "NaN that passes": (steps(0, 5, "nan") + steps(5, 7), "none"),
    "NaN that never raises": (steps(0, 5) + steps(5, 9, "nan"), "nan_loss"),
    "NaN, then a bare assertion": ("NaN detected\n" + traceback("AssertionError"), "nan_loss"),
    "NaN, then a bare exit": (steps(0, 1, "nan") + torchrun_report(0), "nan_loss"),
    "NaN, then a bug": (steps(0, 1, "nan") + traceback(BUG), "user_error"),
    "NaN, then an unknown error": (steps(0, 1, "nan") + traceback(ODD), "unknown"),
    "an unknown error, then an echo": (traceback(ODD) + traceback(PEER) + torchrun_report(0), "unknown"),
    "an unknown error while tearing down": (
        traceback(BUG, caught=True) + DURING + traceback(ODD),
        "user_error",
    ),
    "the compiler carries a cause": (carried(COMPILER, FULL), "disk_full"),
    "the compiler carries a bug": (carried(COMPILER, BUG), "user_error"),
    "the compiler carries an import": (carried(COMPILER, "ImportError: no triton_key"), "environment"),
    "the compiler carries the unknown": (carried(COMPILER, ODD), "unknown"),
    "carriers within carriers": (
        traceback("torch._inductor.exc.InductorError: LoweringException: MemoryError: big"),
        "host_oom",
    ),
    "a compile worker carries a cause": (
        carried(
            "torch._inductor.exc.InductorError: SubprocException: An exception occurred in a subprocess:",
            "\nName=f\n" + traceback("ImportError: x", caught=True),
        ),
        "environment",
    ),
    "tracing meets a wrong shape": (
        traceback("torch._dynamo.exc.TorchRuntimeError: Dynamo failed to run FX node with fake tensors: f"),
        "user_error",
    ),
    "Ray carries a cause": (
        carried(
            "ray.exceptions.RayTaskError(ImportError): ray::fit()", '  File "a.py", line 1, in fit\n    f()\n'
        )
        + "ImportError: x\n"
        + slurm("DUE TO TIME LIMIT "),
        "environment",
    ),
    "a distributed save carries a cause": (
        carried("torch.distributed.checkpoint.api.CheckpointException: ranks", traceback(FULL, caught=True)),
        "disk_full",
    ),
    "a carrier whose load never comes": (
        carried(COMPILER, "note\n" * 60) + traceback(FULL, caught=True),
        "unknown",
    ),
    "garbage after a time-out": (WATCHDOG + of_rank(2, traceback("IndexError: list index")), "hang"),
    "an OOM after a time-out": (WATCHDOG + traceback(OOM) + torchrun_report(2, -6), "hang"),
    "a late cause from the absent rank": (WATCHDOG + of_rank(0, traceback(BUG)), "user_error"),
    "a bug long after a time-out": (WATCHDOG + steps(0, 9) + traceback(BUG), "user_error"),
    "a worker's SIGTERM from scancel": (
        traceback("RuntimeError: DataLoader worker (pid 5) is killed by signal: Terminated.") + slurm(),
        "cancelled",
    ),
    "a class's name in another rank's source": (
        traceback("    from store import LockError\nImportError: x"),
        "environment",
    ),
    "a spawned process dies, and the job waits": (SPAWNED + "ImportError: x\n" + TIME_LIMIT, "environment"),
    "a tracker's thread": (
        f'Thread Sender:\n  File "{SITE}/wandb/sdk/internal/a.py", line 1, in run\n    get()\nEOFError',
        "none",
    ),
    "a later job that opens as the first did": (
        "job 1 starts\n" + steps(0, 5) + slurm() + "job 2 starts\n" + steps(0, 5),
        "none",
    ),
    "an epilogue that opens as the job did": (
        "job 1 of user a\n" + slurm() + "job 1 of user a\n",
        "cancelled",
    ),
    "a later run that opens as the first did": (
        "reading the options\n" + traceback(OOM) + torchrun_report(0) + "reading the options\nTerminated\n",
        "killed",
    ),
    "another node opens late": (
        "reading the options\n" * 2
        + traceback(OOM)
        + torchrun_report(0)
        + "reading the options\n"
        + WATCHDOG,
        "cuda_oom",
    ),
    "a later trial of a sweep": (
        traceback(OOM)
        + traceback("CalledProcessError: Command '['python', 'a.py']' failed")
        + traceback(BUG),
        "user_error",
    ),
    "a later run after Ctrl-C": (steps(0, 50) + traceback("KeyboardInterrupt") + steps(0, 50), "none"),
    "a Ctrl-C that the trainer handles": (traceback(PEER) + "Caught a keyboard interrupt\n", "cancelled"),
    "the shell reports scancel's signal": ("Terminated\n" + slurm(), "cancelled"),
    "two ranks' types in one line": (traceback("NameErrorNameError: : name 'x'name 'x'"), "user_error"),
    "NaN, then a probability out of range": (
        steps(0, 1, "nan") + traceback("RuntimeError: all elements of input should be between 0 and 1"),
        "nan_loss",
    ),
    "a group carries a cause": (
        prefixed("  | ", traceback("ExceptionGroup: errors (1 sub-exception)"))
        + "  +-+---- 1 ----\n"
        + prefixed("    | ", traceback("ImportError: x", caught=True)),
        "environment",
    ),
    "Hydra carries a cause": (
        "Error executing job with overrides: []\nError in call to target 'a.Net':\nTypeError('no width')\n",
        "user_error",
    ),
    "only a status": (steps(0, 5) + torchrun_report(0), "unknown"),
}


@pytest.mark.parametrize("name", CASES)
def test_class(name):
    log, wanted = CASES[name]
    assert diagnose(log).cls == wanted


def test_the_answer_names_rank_host_line_evidence_and_echo():
    cause = traceback(BUG, (f"{SITE}/torch/nn/module.py", "forward", "return f(x)"))
    log = of_rank(0, traceback(PEER)) + of_rank(1, cause) + torchrun_report(1)
    answer = diagnose(log)
    assert (answer.rank, answer.host, answer.summary) == (1, "node3", BUG)
    assert answer.where == "train.py:11: step(batch)"
    assert answer.echoes == [PEER]
    assert len(answer.evidence) == 2
    assert all(line.text in log.split("\n")[line.number - 1] for line in answer.evidence)


def test_torchruns_guess_loses_to_a_traceback():
    assert diagnose(of_rank(0, traceback(PEER)) + of_rank(1, traceback(BUG)) + torchrun_report(0)).rank == 1


def test_a_local_rank_becomes_global():
    assert diagnose(torchrun_report(9, -11, local=1)).rank == 9


def test_a_rank_that_times_out_is_not_blamed():
    assert diagnose(WATCHDOG + torchrun_report(2, -6)).rank is None


@pytest.mark.parametrize(
    ("log", "rank"),
    [
        (timed_out(0, 1, 3), 2),
        ("world_size: 4\n" + timed_out(0, 1, 2), 3),
        ("NCCL INFO comm 0x1 rank 1 nranks 8\n" + timed_out(0, 1, 3), None),
        (timed_out(0, 1, 2, 3), None),
        (timed_out(0, 1) + timed_out(3, number=8), None),
    ],
)
def test_the_one_rank_that_did_not_wait_is_blamed(log, rank):
    assert diagnose(log).rank == rank


def srun(tasks, how="Exited with exit code 1"):
    return f"srun: error: node3: {'task' if isinstance(tasks, int) else 'tasks'} {tasks}: {how}\n"


def deepspeed(*finished, world_size=3):
    lines = [
        *(f"[INFO] [launch.py:1:main] Process {70 + rank} exits successfully." for rank in finished),
        *(f"[INFO] [launch.py:2:sigkill_handler] Killing subprocess {70 + rank}" for rank in range(3)),
        "[ERROR] [launch.py:3:sigkill_handler] ['python', '--local_rank=2'] exits with return code = 1",
    ]
    return f"dist_world_size={world_size}\n" + traceback(BUG) + "\n".join(lines) + "\n"


IN_A_GROUP = "[E ProcessGroupNCCL.cpp:1] [PG 4 Rank 1] watchdog thread terminated: CUDA error: misaligned\n"
LIGHTNING = "[rank: 2] Child process with PID 9 terminated with code 1. Forcefully terminating all others\n"
BLAME = {
    "srun's first task": (traceback(BUG) + srun(2) + srun("0-1,3", "Terminated"), 2),
    "a task out of memory": (srun(5, "Out Of Memory") + slurm(), 5),
    "a task that crashes": (srun(0, "Segmentation fault") + traceback(PEER) + srun(1), 0),
    "tasks that end together": (traceback(BUG) + srun("0-2") + srun(3), None),
    "the only task": (traceback(BUG) + srun(0), None),
    "a task that is a whole node": (BANNER + srun(1, "Out Of Memory"), None),
    "a traceback against srun": (of_rank(1, traceback(BUG)) + srun(0) + srun(1), 1),
    "a task of an earlier run": (traceback(OOM) + srun(1) + traceback(BUG) + srun(3), 3),
    "the peer that was lost": (srun(0) + of_rank(1, traceback(PEER)) + srun(1), 0),
    "a task that lost its peer": (of_rank(1, traceback(PEER)) + srun(1), None),
    "a task that may have lost its peer": (traceback(PEER) + srun(1), None),
    "DeepSpeed's one unfinished rank": (deepspeed(2, 0), 1),
    "DeepSpeed's last command": (deepspeed(0), None),
    "DeepSpeed on one node of two": (deepspeed(2, 0, world_size=6), None),
    "Lightning's child": (traceback(BUG) + LIGHTNING, 2),
    "a child that lost its peer": (traceback(BUG) + of_rank(2, traceback(PEER)) + LIGHTNING, None),
    "a rank within a group": (of_rank(13, IN_A_GROUP), 13),
    "a rank behind a node's label": (prefixed("0: ", IN_A_GROUP), 1),
}


@pytest.mark.parametrize("name", BLAME)
def test_rank(name):
    log, rank = BLAME[name]
    answer = diagnose(log)
    assert answer.cls != "none" and answer.rank == rank


def test_a_rank_that_torchrun_killed_is_no_evidence():
    log = "Sending process 12 closing signal SIGTERM\n" + torchrun_report(0) + "  exitcode  : -9 (pid: 12)\n"
    assert diagnose("Unable to shutdown process 12 via 15, forcefully exiting via 9\n" + log).cls == "unknown"
    assert diagnose(log).cls == "killed"  # it was dying already when torchrun's SIGTERM came


def test_spawn_names_the_rank():
    parent = traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
    answer = diagnose(
        f"{parent}\n-- Process 3 terminated with the following error:\n{traceback(OOM, caught=True)}"
    )
    assert (answer.cls, answer.rank) == ("cuda_oom", 3)


def test_a_nan_column_changes_the_advice_on_unused_parameters():
    error = traceback("RuntimeError: Expected to have finished reduction in the prior iteration")
    plain = diagnose(error)
    answer = diagnose("  5/99   0.20   0.08    nan   0.75   43:  15%|█▍  | 538/3625 08:52\n" + error)
    assert (answer.cls, answer.related, plain.related) == ("ddp_unused_parameters", ["nan_loss"], [])
    assert "NaN" in answer.advice and "NaN" not in plain.advice
