"""The checks. Each returns what it has observed, or raises `Failed`."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from gpu_check.runs import Launched, Runner, Seen, require

TRAINER = "trainer.py --workers=0"  # the checks of restarts have a loader's worker, and that is enough
AUTOSAVE = "autosave.every=10"
COLD = "warm=false"  # for a run in which no attempt could start warm, so that none waits for a fork server
NAN_STEP, NAN_DELAY = 25, 16  # the loss is read late, and the script gets two steps to mend its weights
MOST_WAITS = 0.2  # of the steps
MEMORY_SHARE = 0.7  # of the bare job's peak; either remedy needs little over half


def nan_watch(runner: Runner) -> str:
    launched = runner.launch(f"{TRAINER} --fault=batch@{NAN_STEP}", AUTOSAVE)
    launched.finished("nan_loss", "drop_bad_updates")
    stop, dropped = launched.ends[0].step or 0, [each.step for each in launched.ends[-1].dropped]
    require(stop <= NAN_STEP + NAN_DELAY, f"the NaN of step {NAN_STEP} was only caught at step {stop}")
    require(dropped == [NAN_STEP], f"the updates of steps {dropped} were dropped")
    return (
        f"A NaN batch at step {NAN_STEP}: {launched.history}. "
        "Only that update was dropped, and the job ended with finite weights."
    )


def nan_cost(runner: Runner) -> str:
    """The times are only reported: on a GPU that others use, they would fail at random."""
    bare, launched = runner.bare("timed.py"), runner.launch("timed.py", COLD, "autosave.every=never")
    seen = launched.finished()
    require(launched.ends[-1].watched, "the probe did not watch the weights")
    _require_same_weights(seen, bare)
    waits = (
        f"waited for the device in {seen['waits']} of {seen['counted']} steps, and in {bare['waits']} bare"
    )
    require(seen["waits"] <= MOST_WAITS * seen["counted"], f"the job {waits}")
    watched, alone = seen["milliseconds"], bare["milliseconds"]
    return (
        f"A step took {watched:.2f} ms, and {alone:.2f} ms bare ({watched / alone - 1:+.1%}, not judged). "
        f"The job {waits}. Its weights are the bare run's."
    )


def bf16(runner: Runner) -> str:
    if not runner.machine.has_bf16:
        observed = _overflow(runner, "fp32", "drop_bad_updates")
        return f"This GPU has no bf16, so the launcher had to pass it over. {observed}"
    return _overflow(runner, "bf16")


def fp32(runner: Runner) -> str:
    return _overflow(runner, "fp32", "bf16", "drop_bad_updates")  # the ladder has both before fp32


def _overflow(runner: Runner, remedy: str, *forbidden: str) -> str:
    job = f"{TRAINER} --half --fused --fault=overflow@25"
    launched = runner.launch(job, AUTOSAVE, _forbid(*forbidden))
    seen = launched.finished("nan_loss", remedy)
    require(len(launched.ends) == 2, f"it took more than one restart: {launched.history}")
    dtype = {"bf16": "bfloat16", "fp32": "float32"}[remedy]
    require(seen["dtype"] == dtype, f"under {remedy} the model's output was {seen['dtype']}")
    require(math.isfinite(seen["loss"]), f"under {remedy} the last loss was {seen['loss']}")
    return (
        f"fp16 overflows from step 25: {launched.history}. "
        f"The model's output was then {dtype}, and its loss finite."
    )


def oom_segments(runner: Runner) -> str:
    job = f"{TRAINER} --steps=20 --fault=fragments@5 --megabytes=700"
    launched = runner.launch(job, COLD, _forbid("recompute", "micro_batch"))
    seen = launched.finished("cuda_oom", "expandable_segments")
    require(seen["expandable"], "the allocator had no expandable segment")
    return f"Fragmented memory under a cap of 700 MB: {launched.history}. The job's segments were expandable."


def oom_recompute(runner: Runner) -> str:
    bare, seen, observed = _too_large(runner, "recompute", other="micro_batch")
    _require_same_weights(seen, bare)
    return f"{observed} Its weights are the bare run's."


def oom_micro_batch(runner: Runner) -> str:
    bare, seen, observed = _too_large(runner, "micro_batch", other="recompute")
    work = f"{seen['steps']} updates from {seen['samples']} samples, in batches of {seen['batch']}"
    is_same = (seen["steps"], seen["samples"]) == (bare["steps"], bare["samples"])
    require(is_same and seen["batch"] < bare["batch"], f"the job made {work}")
    return f"{observed} It made the same {work} instead of {bare['batch']}."


def _too_large(runner: Runner, remedy: str, other: str) -> tuple[Seen, Seen, str]:
    job = f"{TRAINER} --steps=20 --rows={4096 if runner.machine.gpu else 64}"
    bare = runner.bare(job)
    cap = MEMORY_SHARE * bare["peak"]
    launched = runner.launch(f"{job} --megabytes={cap:.3f}", _forbid("expandable_segments", other))
    seen = launched.finished("cuda_oom", remedy)
    observed = f"A job of {bare['peak']:,.1f} MB under a cap of {cap:,.1f}: {launched.history}."
    return bare, seen, f"{observed} Its peak was then {seen['peak']:,.1f} MB."


def assert_label(runner: Runner) -> str:
    launched = runner.launch(f"{TRAINER} --fault=label@5", COLD)
    launched.stopped("index_out_of_range")
    pattern = r"Assertion .*n_classes.* failed" if runner.machine.gpu else r"IndexError: Target .*"
    error = re.search(pattern, launched.printed(1, "err") + launched.printed(1, "out"))
    require(error, "the job did not print the error that was to be provoked")
    return f"A label out of range: {launched.history}, and no restart. The job printed: {error and error[0]}"


def assert_line(runner: Runner) -> str:
    launched = runner.launch(f"{TRAINER} --fault=kernel@5", COLD)
    launched.stopped("device_assert", "device_assert")
    where = launched.ends[-1].diagnosis.where or "no line"
    require(launched.ends[-1].applied == ["launch_blocking"], f"no blocking launches: {launched.history}")
    require(where.endswith("# the failing kernel"), f"the launcher blames {where}")
    return (
        f"An assertion in a kernel: {launched.history}, which stopped the run at {where.rpartition('/')[2]}"
    )


def warm_restart(runner: Runner) -> str:
    launched, seen, observed = _killed(runner, "trainer.py --half", ranks=2)
    require(seen["preloaded"], "the job had to import torch itself")
    cold, warm = (each.finished.first_step_time - each.began.time for each in launched.run.attempts)
    return (
        f"Two ranks over {seen['backend']}. {observed} "
        f"The restart had torch preloaded, and took {warm:.1f} s to its first step against {cold:.1f} s cold."
    )


def autosave(runner: Runner) -> str:
    launched, _, observed = _killed(runner, "trainer.py --half --fused")
    steps = [int(step) for step in re.findall(r"^step (\d+) loss", launched.printed(2, "out"), re.MULTILINE)]
    require(steps == list(range(41, 61)), f"the restart printed the steps {steps}")
    return f"{observed} The restart printed only steps 41 to 60."


def _killed(runner: Runner, job: str, ranks: int = 0) -> tuple[Launched, Seen, str]:
    launched = runner.launch(f"{job} --fault=kill@45", AUTOSAVE, ranks=ranks)
    seen = launched.finished("killed")
    require(len(launched.ends) == 2, f"it took more than one restart: {launched.history}")
    landings = [(each.step, each.difference) for each in launched.run.attempts[-1].landed.values()]
    require(landings, "the restart did not land on an autosave")
    require(landings == [(40, None)], f"the landing was not an exact one on step 40: {landings}")
    require(launched.ends[-1].start == "warm", f"the restart was cold: {launched.ends[-1].why_cold}")
    _require_same_weights(seen, runner.bare(job, ranks))
    landed = "It landed exactly on the autosave of step 40, and ended with the bare run's weights."
    return launched, seen, f"SIGKILL in step 45: {launched.history}. {landed}"


def data_parallel(runner: Runner) -> str:
    return _ungatherable(runner, "one_device", "nproc=1", slice_length=32)


def ddp(runner: Runner) -> str:
    return "Two ranks. " + _ungatherable(runner, "ddp", "nproc=2", COLD, slice_length=16)


def _ungatherable(runner: Runner, remedy: str, *overrides: str, slice_length: int) -> str:
    bare, launched = runner.bare("replicated.py"), runner.launch("replicated.py --ints", *overrides)
    require(bare["slices"] == 40, f"bare, DataParallel ran {bare['slices']} replicas in 20 steps")
    seen = launched.finished("data_parallel", remedy)
    calls = f"{seen['slices']} times on {seen['slice']} of 32 samples"
    require((seen["slices"], seen["slice"]) == (20, slice_length), f"rank 0 ran the model {calls}")
    gap = max(abs(one - other) for one, other in zip(seen["weights"], bare["weights"], strict=True))
    require(gap < 1e-8, f"the weights differ from DataParallel's by {gap:.1e}")
    return (
        f"gather fails on device_ids=[0, 0]: {launched.history}. Rank 0 ran the model {calls}, "
        f"and the weights differ from a healthy DataParallel's by {gap:.1g}."
    )


def _forbid(*remedies: str) -> str:
    return f"policy.forbid=[{','.join(remedies)}]"


def _require_same_weights(seen: Seen, bare: Seen) -> None:
    require(seen["digest"] == bare["digest"], "the weights differ from those of the bare run")


class Check(NamedTuple):
    run: Callable[[Runner], str]
    stand_in: str  # what a rehearsal has in place of the GPU


_HALF = "the CPU's fp16, autocast and GradScaler"
_MEMORY = "a count of live activations raises the allocator's error"
_REPLICAS = "both replicas are one module on the CPU"
CHECKS = {
    "nan-watch": Check(nan_watch, "the CPU, where the loss is read at once"),
    "nan-cost": Check(nan_cost, "the CPU's times, and a call of tolist counts as a wait"),
    "bf16": Check(bf16, _HALF),
    "fp32": Check(fp32, _HALF),
    "oom-segments": Check(oom_segments, "the job raises the allocator's error unless the variable is set"),
    "oom-recompute": Check(oom_recompute, _MEMORY),
    "oom-micro-batch": Check(oom_micro_batch, _MEMORY),
    "assert-label": Check(assert_label, "the CPU's IndexError in place of the kernel's assertion"),
    "assert-line": Check(assert_line, "the job raises CUDA's error, late unless launches are blocking"),
    "warm-restart": Check(warm_restart, "the CPU and gloo in place of CUDA and NCCL"),
    "autosave": Check(autosave, "the CPU's tensors and random generator"),
    "data-parallel": Check(data_parallel, _REPLICAS),
    "ddp": Check(ddp, f"{_REPLICAS}, and gloo is in place of NCCL"),
}
