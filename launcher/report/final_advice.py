"""The advice for a run that gave up, which takes into account the remedies that it has tried."""

import re

from launcher.policy import remedies
from launcher.run.replay import Attempt, Run

NEAR = 4  # failures this many steps apart count as the same step, as the probe checks only that often
SAME_PLACE = "Each time it came near step {:,}, which points at the data: inspect the batches just before."
SKIP = "policy.allow=[skip_batches] lets the launcher drop their updates."
ANYWHERE = (
    "Look for non-finite inputs, and for a log, a root or a division that can meet zero: "
    "torch.autograd.set_detect_anomaly(True) names the operation. If the loss climbs first, clip the "
    "gradients or lengthen the warm-up."
)
RATE_IS_FIXED = (
    "The launcher was not to lower the learning rate, as in a sweep of it, and this one may simply be too "
    "high. To keep it, clip the gradients or lengthen the warm-up."
)
# The words by which a sentence of advice suggests a remedy, or a plain restart.
SUGGESTS = {
    "restart": r"^Restart|A retry can pass",
    "find_unused_parameters": r"find_unused_parameters=True",
    "static_graph": r"static_graph=",
    "non_reentrant": r"use_reentrant=False",
    "ddp": r"[Ss]witch (from nn.DataParallel )?to DistributedDataParallel",
    "one_device": r"[Uu]se one device",
    "expandable_segments": r"expandable_segments:True",
    "recompute": r"^Recompute",
    "micro_batch": r"^Halve the batch",
    "loader_workers": r"fewer (DataLoader )?workers|num_workers=0",
    "plain_attention": r"plain attention",
    "cudnn_off": r"cudnn\.enabled",
    "launch_blocking": r"CUDA_LAUNCH_BLOCKING",
    "timeout_scale": r"[Rr]aise the process group's timeout",
    "even_loaders": r"uneven batches|same number",
    "trust_own_checkpoints": r"weights_only=False",
}


def parting_advice(run: Run) -> str:
    """The last diagnosis's advice, unless that would recommend a remedy that has already failed."""
    last = run.last
    if not last or not last.diagnosis:
        return ""
    alike = [
        attempt
        for attempt in run.attempts
        if attempt.launch == last.launch and attempt.diagnosis and attempt.diagnosis.cls == last.diagnosis.cls
    ]
    if last.diagnosis.cls != "nan_loss":
        return _without_what_was_tried(last.diagnosis.advice, alike)
    tried = list(dict.fromkeys(filter(None, map(_confirmed, alike))))
    if not tried:
        is_fixed = run.opened and "lr_scale" in run.opened.forbidden and not _recipe_has_advice(run)
        return RATE_IS_FIXED if is_fixed else last.diagnosis.advice
    sentences = [f"The NaN came even with {'; with '.join(tried)}."]
    if last.decision and last.decision.skipped:
        sentences.append(f"Not tried: {'; '.join(dict.fromkeys(last.decision.skipped))}.")
    return " ".join([*sentences, last.diagnosis.advice if _recipe_has_advice(run) else _what_is_left(alike)])


def _without_what_was_tried(advice: str, failed: list[Attempt]) -> str:
    """Leave out each sentence that suggests something in spite of which these attempts failed."""
    tried = {
        name: value
        for attempt in failed
        for name, value in attempt.began.remedies.items()
        if name in SUGGESTS and attempt.finished and name in attempt.finished.applied
    }
    patterns = [SUGGESTS[name] for name in (*tried, *(["restart"] if failed[1:] else []))]
    sentences = re.split(r"(?<=[a-z0-9)\]]\.) (?=[A-Z])", advice)
    kept = [each for each in sentences if not any(re.search(pattern, each) for pattern in patterns)]
    if kept == sentences:
        return advice
    despite = f"with {' and with '.join(remedies.describe(tried))}" if tried else "after a restart"
    return " ".join([f"It failed again {despite}.", *kept])


def _confirmed(attempt: Attempt) -> str:
    """Describe the attempt's numerical remedies, leaving out any that never took effect."""
    applied = attempt.finished.applied if attempt.finished else []
    numerical = remedies.numerical(attempt.began.remedies)
    return " and ".join(remedies.describe({name: numerical[name] for name in numerical if name in applied}))


def _recipe_has_advice(run: Run) -> bool:
    """Whether the recipe gives its own advice on a NaN loss, written for this trainer."""
    config = run.opened.provenance.get("config", {}) if run.opened else {}
    return "nan_loss" in config.get("recipe", {}).get("advice", {})


def _what_is_left(diverged: list[Attempt]) -> str:
    steps = [attempt.finished.step for attempt in diverged if attempt.finished and attempt.finished.step]
    if len(steps) < max(2, len(diverged)) or max(steps) - min(steps) > NEAR:
        return ANYWHERE
    skipped = any("skip_batches" in attempt.began.remedies for attempt in diverged)
    return SAME_PLACE.format(min(steps)) + ("" if skipped else f" {SKIP}")
