"""Installs the probe in a process.

A process that starts cold calls `activate`. A fork server belongs to no attempt, so it calls only `prepare`,
before it preloads libraries. Each of its forks then calls `activate`.
"""

from __future__ import annotations

import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ..shared.events import ProbeSettings
from ..shared.paths import AttemptFolder
from ..shared.variables import ATTEMPT_VARIABLE, JOB_VARIABLE
from . import ranks, remedies, signals
from .core import Probe
from .endings import Endings
from .patching import around
from .resume import parsers

# The modules that patch torch in every run, in this order. A fork server installs them before it knows the
# attempt, so their patches look up settings and remedies only when they are called.
_OBSERVERS = (
    "ranks",
    "abilities",
    "steps",
    "remedies.precision",
    "remedies.ddp_options",
    "remedies.process_groups",
    "remedies.loaders",
    "device_memory",
    "background",
    "positions",
    "resume.guess_check",
    "frameworks",
    "saves",
)
# By library: the module of `trackers` that patches it.
_TRACKERS = {
    "tensorboard.summary.writer.event_file_writer": "event_marks",
    "tensorboardX.event_file_writer": "event_marks",
    "wandb": "wandb_runs",
}

probe = Probe()
_endings = Endings(probe)
_prepared = False


def prepare() -> None:
    """Patch torch, now or when it is imported."""
    global _prepared
    if not _prepared:
        _prepared = True
        os.register_at_fork(after_in_child=probe.forked)
        parsers.install()
        probe.after_import("torch", _observe)
        probe.after_import("torch.distributed.distributed_c10d", _endings.patch_torch)


def activate() -> None:
    """Join the attempt that the environment names, if it names one."""
    if probe.active or not os.environ.get(ATTEMPT_VARIABLE):
        return
    probe.active = True
    probe.folder = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE]).absolute())
    with probe.guard("reading its settings"):
        probe.configure(ProbeSettings.read(probe.folder.settings))
    with probe.guard("finding its rank"):
        ranks.claim_at_start(probe)
    with probe.guard("preparing for progress bars"):
        import_module(".progress_bars", __package__).install(probe)
    if JOB_VARIABLE in os.environ and probe.has_settings:
        with probe.guard("setting SLURM's variables"):
            import_module(".slurm_ranks", __package__).set_variables(probe)
    with probe.guard("watching how the script ends"):
        _endings.install()
        signals.install(probe)
    prepare()
    probe.after_import("torch", lambda torch: ranks.offer_stack(probe))
    probe.after_import("torch", lambda torch: remedies.install(torch, probe))
    for library, part in _TRACKERS.items():
        probe.after_import(library, partial(_follow_tracker, part))
    with probe.guard("preparing for autosaves"):
        if probe.folder.autosave_orders.exists():
            import_module(".autosave", __package__).install(probe)
    probe.after_import("torch.distributed.launcher.api", _hasten_torchrun)
    with probe.guard("watching for warm restarts"):
        import_module("..warm.import_notes", __package__).install(probe)


def _observe(torch: Any) -> None:
    for part in _OBSERVERS:
        with probe.guard(f"installing {part.rpartition('.')[2]}"):
            import_module(f".{part}", __package__).install(torch, probe)


def _follow_tracker(part: str, library: Any) -> None:
    import_module(f".trackers.{part}", __package__).install(library, probe)


def _hasten_torchrun(api: Any) -> None:
    """Spare a cold torchrun the teardown of torch once its ranks are done, which makes up for our start."""

    def launch_agent(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        spec = getattr(sys.modules["__main__"], "__spec__", None)
        if spec and spec.name == "torch.distributed.run":
            import_module("..warm.program", __package__).exit_at_once(0)
        return result

    if not probe.claimed:
        around(api, "launch_agent", launch_agent)
