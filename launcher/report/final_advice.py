"""The advice for a run that gave up, which takes into account the remedies that it has tried."""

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


def parting_advice(run: Run) -> str:
    """The last diagnosis's advice, unless that would recommend a remedy that has already failed."""
    last = run.last
    if not last or not last.diagnosis:
        return ""
    diverged = [
        attempt
        for attempt in run.attempts
        if attempt.launch == last.launch and attempt.diagnosis and attempt.diagnosis.cls == "nan_loss"
    ]
    tried = list(dict.fromkeys(filter(None, map(_confirmed, diverged))))
    if last.diagnosis.cls != "nan_loss" or not tried:
        return last.diagnosis.advice
    sentences = [f"The NaN came even with {'; with '.join(tried)}."]
    if last.decision and last.decision.skipped:
        sentences.append(f"Not tried: {'; '.join(dict.fromkeys(last.decision.skipped))}.")
    return " ".join(
        [*sentences, last.diagnosis.advice if _recipe_has_advice(run) else _what_is_left(diverged)]
    )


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
