"""Forked ranks behave like cold ones, under the real torchrun."""

import json

import psutil

# Plays a library that reads its rank and sets a variable when it is imported, as Lightning and sklearn do.
LIBRARY = """
import os
rank, device, pid = os.environ["RANK"], os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()
os.environ["SET_BY_LIBRARY"] = "1"
"""

TRAINER = """
import atexit, json, os, pickle, random, resource, signal, sys, threading
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
import numpy, torch
import torch.distributed as dist
from torch.utils.data import DataLoader

class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index * index

if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = "7"
    import timm, helper
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    total = torch.tensor([rank + 1.0])
    dist.all_reduce(total)
    methods = ["fork", "spawn"] if rank == 0 and sys.argv[-1] == "loaders" else []
    loaders = [DataLoader(Squares(), 4, num_workers=1, multiprocessing_context=m) for m in methods]
    main = sys.modules["__main__"]
    portrait = {
        "same": {
            "total": total.item(),
            "threads": torch.get_num_threads(),
            "argv": sys.argv[:3],
            "path": sys.path,
            "cwd": os.getcwd(),
            "main": [sorted(vars(main)), main.__file__, repr(main.__spec__), type(main.__loader__).__name__],
            "env": {k: v for k, v in os.environ.items() if not k.startswith(("LAUNCH", "MASTER", "TORCHE"))},
            "library": [timm.rank, timm.device],
            "handlers": [getattr(h, "__name__", str(h)) for h in map(signal.getsignal, range(1, 32))],
            "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            "wakeup": signal.set_wakeup_fd(-1),
            "leader": os.getsid(0) == os.getpid(),
            "nice": os.nice(0),
            "umask": os.umask(0o22),
            "files": resource.getrlimit(resource.RLIMIT_NOFILE),
            "stdin": os.readlink("/proc/self/fd/0"),
            "unbuffered": sys.stdout.write_through,
            "helper": helper.pid == os.getpid(),
        },
        "random": [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()],
        "port": os.environ["MASTER_PORT"],
        "preloaded": timm.pid != os.getpid(),
        "loaded": [next(iter(loader)).tolist() for loader in loaders],
    }
    dist.barrier()

    @atexit.register
    def last():
        portrait["pickled"] = type(pickle.loads(pickle.dumps(Squares()))) is Squares
        print(json.dumps(portrait), flush=True)
        os._exit(0)  # gloo now and then aborts later in the exit
"""


def test_a_warm_rank_is_like_a_cold_one(attempts):
    setup = ["umask 027", "ulimit -Sn 900", "trap '' HUP USR1", "export FROM_SETUP=1"]
    job = attempts(
        ["code/train.py", "", "a b"], torchrun=[], nproc=2, setup=setup, env={"OMP_NUM_THREADS": "2"}
    )
    job.write("code/train.py", TRAINER)
    job.write("code/helper.py", "import os\npid = os.getpid()\n")
    job.write("site-packages/timm.py", LIBRARY)

    def portraits(ended):
        assert ended.code == 0, ended.err
        return [json.loads(line) for line in ended.out.splitlines()]

    first = job.run()
    second, third = job.run(), job.run("loaders")
    assert first.why_cold and (second.why_cold, third.why_cold) == (None, None)
    cold, warm, later = portraits(first), portraits(second), portraits(third)

    assert [rank["same"] for rank in warm] == [rank["same"] for rank in cold]
    assert [rank["same"]["library"] for rank in warm] == [["0", "7"], ["1", "7"]]
    assert warm[0]["same"]["threads"] == 1 and warm[0]["same"]["helper"]
    assert [rank["preloaded"] for rank in cold + warm] == [False, False, True, True]
    assert all(rank["pickled"] for rank in warm)
    assert later[0]["loaded"] == [[0, 1, 4, 9]] * 2
    numbers = [number for rank in cold + warm + later for number in rank["random"]]
    assert len(set(numbers)) == len(numbers)

    server = psutil.Process(job.warm_start._server._notes.first("pid"))
    family = [server, *server.children(recursive=True)]
    job.warm_start.close()
    assert not any(process.is_running() and process.status() != "zombie" for process in family)
