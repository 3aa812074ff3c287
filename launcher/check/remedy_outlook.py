"""Judges from a rehearsal whether each remedy of the catalogue could help this script. Pure."""

from launcher.check.findings import Finding
from launcher.check.observations import Observations
from launcher.check.stand_in import StandIn
from launcher.policy.ladder import OPT_IN
from launcher.policy.remedies import CATALOGUE
from launcher.run.plan import Plan
from launcher.shared import events

# What a remedy is for: a fact about the script, and how to say that it does not hold.
_HALF = "half_precision", "no half precision was seen"
_DDP = "uses_ddp", "it does not use DDP"
_DATA_PARALLEL = "uses_data_parallel", "it does not use DataParallel"
_GPU = "uses_gpu", "it uses no GPU"
_RANKS = "several_ranks", "it has one rank"
_NEEDS = {
    "bf16": [_HALF, ("bf16_possible", "it does not use fp16 on a device that has bf16")],
    "fp32": [_HALF],
    "even_loaders": [_RANKS, ("has_loader", "it has no DataLoader")],
    "find_unused_parameters": [_DDP],
    "static_graph": [_DDP],
    "non_reentrant": [_DDP, ("checkpointing", "no reentrant activation checkpointing was seen")],
    "ddp": [_DATA_PARALLEL],
    "one_device": [_DATA_PARALLEL],
    "expandable_segments": [_GPU],
    "loader_workers": [("loader_workers", "no loader with workers was seen")],
    "plain_attention": [_GPU],
    "cudnn_off": [_GPU],
    "launch_blocking": [_GPU],
    "nccl_p2p_off": [_RANKS, ("nccl", "it does not use NCCL")],
    "timeout_scale": [_RANKS],
}
_DEPEND_ON_GPUS = {"half_precision", "bf16_possible", "uses_gpu", "nccl", "uses_data_parallel"}
_DEPEND_ON_RANKS = {"uses_ddp", "several_ranks", "nccl"}
_ADVICE = {
    "micro_batch": "Give it options for both, or leave room in the GPU's memory.",
    "recompute": "Leave room in the GPU's memory.",
    "skip_bad_samples": "Have the script skip what it cannot read.",
    "ddp": "Set nproc to the number of GPUs; otherwise one_device is used.",
    "drop_bad_updates": "A bad batch gets the next remedy for a NaN.",
    "expandable_segments": "Use a newer torch.",
}
_MAP_IT = "A recipe can map it to a flag of the script's."


def judge(seen: Observations, stand_in: StandIn) -> list[Finding]:
    facts = seen.facts
    if any(getattr(each, "world", 1) > 1 for each in seen.every(events.Event)):
        facts.add("several_ranks")
    return [_outlook(name, seen, facts, stand_in) for name in CATALOGUE]


def _outlook(name: str, seen: Observations, facts: set[str], stand_in: StandIn) -> Finding:
    plan, ends = stand_in.plan, [each.finished for each in seen.run.attempts if each.finished]
    if any(name in each.applied and each.step for each in ends):
        return Finding(name, "works", "it took effect in the check")
    if ban := _ban(name, plan):
        return Finding(name, "forbidden", ban)
    if name in plan.recipe.remedies:
        return Finding(name, "ready", "the recipe maps it to the script's own options")
    if name == "more_memory":
        if stand_in.is_job:
            return Finding(name, "not_seen", "that depends on the cluster's nodes")
        return Finding(name, "not_needed", "there is no job to requeue")
    if "surveyed" not in facts:
        return Finding(name, "not_seen", "the probe could not look at the script")
    obstacle = next((each.unavailable[name] for each in ends if name in each.unavailable), None)
    if name == "expandable_segments" and "old_allocator" in facts:
        obstacle = "torch is older than 2.1"
    for fact, absence in _NEEDS.get(name, ()):
        if fact in facts or (fact == "bf16_possible" and obstacle):
            continue
        if stand_in.lacks_gpus and fact in _DEPEND_ON_GPUS:
            return Finding(name, "not_seen", "there is no GPU here")
        if stand_in.lacks_ranks and fact in _DEPEND_ON_RANKS:
            return Finding(name, "not_seen", "there is one rank here")
        return Finding(name, "not_needed", absence)
    if obstacle:
        return Finding(name, "gap", obstacle, _ADVICE.get(name, _MAP_IT))
    if name == "recompute" and "has_models" not in facts:
        return Finding(name, "not_seen", "the probe did not find the model")
    return Finding(name, "ready", "not tried; nothing that was seen stands in the way")


def _ban(name: str, plan: Plan) -> str | None:
    policy = plan.policy
    if not policy.restart:
        return "the policy never restarts"
    if name in policy.forbid:
        return "by policy.forbid, the recipe or the sweep"
    if name in policy.forbidden():
        return "the policy keeps the numerics"
    if name in OPT_IN and name not in policy.allow:
        return "policy.allow does not name it"
    rungs = (rung for ladder in policy.ladders.values() for rung in ladder)
    if not any(word.partition(":")[0] == name for rung in rungs for word in rung.remedies):
        return "no ladder of the policy has it"
    return None
