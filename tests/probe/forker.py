"""Imports torch once and runs each script that it is sent in a fork, as a warm restart does."""

import gc
import json
import os
import sys
import threading
import types
from importlib import import_module

install = import_module("_launcher.probe.install")
install.prepare()
for name in ("torch", "torch._dynamo", "torch.utils.checkpoint"):
    import_module(name)
gc.freeze()  # or each fork's collections would copy all pages


def run(request):
    for descriptor, path in ((1, request["out"]), (2, request["err"])):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.path[0] = request["cwd"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = request["script"]
    install.activate()
    try:
        with open(request["script"]) as file:
            exec(compile(file.read(), request["script"], "exec"), vars(main))
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def start(request):
    pid = os.fork()
    if pid == 0:
        code = run(request)
        threading._shutdown()
        os._exit(code)
    return pid


def wait(pid):
    status = os.waitpid(pid, 0)[1]
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


for line in sys.stdin:
    print(json.dumps([wait(pid) for pid in [start(request) for request in json.loads(line)]]), flush=True)
