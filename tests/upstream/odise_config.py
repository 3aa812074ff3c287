"""Runs ODISE's tools/train_net.py as far as its final config, and prints the keys that remedies touch.

The parser, the scaling and the overrides are the real ones. The model's libraries, which need a GPU, are not.
"""

import importlib.abc
import importlib.util
import json
import runpy
import sys
import types

ABSENT = ("mask2former", "odise.modeling", "odise.data", "odise.evaluation", "wandb")


class Anything(types.ModuleType):
    __path__ = []

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self) if name.startswith(ABSENT) else None

    def create_module(self, spec):
        return Anything(spec.name)

    def exec_module(self, module):
        pass


def report(config, args):
    facts = {"amp": config.train.amp.enabled, "out": config.train.output_dir, "resume": args.resume}
    facts |= {"find_unused": config.train.ddp.find_unused_parameters, "lr": config.optimizer.lr}
    facts |= {"world": [args.num_machines, args.machine_rank, args.num_gpus, args.dist_url]}
    print(json.dumps(facts))


sys.meta_path.insert(0, StandIns())
script = runpy.run_path("tools/train_net.py")
script["main"].__globals__.update(default_setup=report, setup_logger=lambda *_, **__: sys.exit())
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        script["main"](script["parse_args"]())
    except SystemExit as end:
        if end.code:
            raise
